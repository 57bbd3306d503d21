#include "rendezvous/admission.h"

#include "base/host.h"
#include "base/secret.h"
#include "rendezvous/wire.h"

#define LONGEST_ARGUMENTS (WIRE_MESSAGE_MAX / 16) /* JSON may need six bytes for each */
#define LONGEST_QUOTE 300

json_t *admission_request(const struct rdzv_settings *rdzv)
{
    return json_pack("{sI so ss so sb si si si si so so so sI}", "uid", (json_int_t)geteuid(),
                     "user", encode_text(user_name(geteuid()).text), "purpose", rdzv->purpose,
                     "run_id", encode_text(rdzv->run_id), "static", rdzv->is_static, "least",
                     rdzv->least, "most", rdzv->most, "node_rank", rdzv->node_rank, "ranks",
                     rdzv->local_ranks, "host", encode_text(host_name()), "local_addr",
                     encode_text(rdzv->local_addr), "script", encode_text(rdzv->script), "checksum",
                     (json_int_t)rdzv->script_checksum);
}

json_t *admission_command(const struct rdzv_settings *rdzv)
{
    AUTO_FREE char *arguments = NULL;
    if (rdzv->arguments) {
        AUTO_STRV struct strv words = secret_hide_in_words(rdzv->arguments);
        AUTO_FREE char *line = strv_command(&words);
        arguments = xstrndup(line, LONGEST_ARGUMENTS);
    }
    return json_pack("{so so}", "arguments", encode_text(arguments), "python",
                     encode_text(rdzv->python));
}

/* Ours is encoded first, as the node's was, since that replaces invalid UTF-8. */
static bool differs(const char *ours, const json_t *node, const char *key)
{
    json_auto_t *encoded = encode_text(ours);
    return ours && !json_equal(encoded, json_object_get(node, key));
}

char *admission_find_other_job(const struct rdzv_settings *rdzv, const json_t *node)
{
    if (differs(rdzv->run_id, node, "run_id"))
        return xformat("it belongs to another job: its --rdzv-id is '%.100s', and the endpoint's "
                       "'%.100s'; give each job a port of its own",
                       field_text(node, "run_id"), rdzv->run_id);
    /* Either the uid or the name may differ between the machines of one user. */
    bool is_other_user =
        field_int(node, "uid") != geteuid() && differs(user_name(geteuid()).text, node, "user");
    if (is_other_user && !rdzv->secret && same_text(rdzv->run_id, "none"))
        return xformat(
            "it belongs to another job: its user is %.40s, and the endpoint's is %s; give "
            "each job a port of its own, or all nodes of one job the same --rdzv-id",
            field_text(node, "user"), user_name(geteuid()).text);
    if (differs(rdzv->purpose, node, "purpose"))
        return xformat("it belongs to another job: it is a %.20s, and the endpoint's is a %s",
                       field_text(node, "purpose"), rdzv->purpose);
    return NULL;
}

static struct label show_nnodes(json_int_t least, json_int_t most)
{
    return least == most ? make_label("%lld", least) : make_label("%lld:%lld", least, most);
}

char *admission_find_mismatch(const struct round *round, const json_t *node, const char *holder)
{
    const struct rdzv_settings *rdzv = round->rdzv;
    json_int_t least = field_int(node, "least");
    json_int_t most = field_int(node, "most");
    json_int_t rank = field_int(node, "node_rank");
    if (field_bool(node, "static") != rdzv->is_static)
        return xformat("the endpoint has --rdzv-backend %s, and the joining node does not; give "
                       "every node the same",
                       rdzv->is_static ? "static" : "c10d");
    if (least != rdzv->least || most != rdzv->most)
        return xformat("the nodes disagree on the job's size: it has --nnodes %s, and the endpoint "
                       "--nnodes %s",
                       show_nnodes(least, most).text, show_nnodes(rdzv->least, rdzv->most).text);
    bool is_in_range = rdzv->is_static ? rank >= 0 && rank < most : rank >= -1 && rank < MAX_NODES;
    if (!is_in_range)
        return xformat("its --node-rank %lld is out of range", rank);
    if (rdzv->is_static && holder)
        return xformat("two nodes have --node-rank %lld: it, and %s, which came first; give each "
                       "node its own, or add --rdzv-backend c10d to all",
                       rank, holder);
    if (rdzv->is_static && round->number)
        return xstrdup("the job has already started");
    json_int_t ranks = field_int(node, "ranks");
    json_int_t room = MAX_WORLD_SIZE;
    FOR_EACH (slot, *round)
        room -= slot->ranks;
    if (ranks < 1 || ranks > room || round_present(round) >= MAX_NODES)
        return xformat("a job has at most %d nodes and %d ranks", MAX_NODES, MAX_WORLD_SIZE);
    return NULL;
}

char *admission_compare_script(const struct rdzv_settings *rdzv, const json_t *node)
{
    const char *host = field_text(node, "host");
    if (differs(rdzv->script, node, "script"))
        return xformat("%.64s runs %.100s, but %s runs %.100s; if these are two jobs, stop them, "
                       "and give each its own --rdzv-id and port",
                       host, field_text(node, "script"), host_name(), rdzv->script);
    json_int_t checksum = field_int(node, "checksum");
    if (checksum > 0 && rdzv->script_checksum > 0 && checksum != rdzv->script_checksum)
        return xformat("%.100s on %.64s differs from that on %s; copy the same file to all nodes, "
                       "or if these are two jobs, give each its own --rdzv-id and port",
                       rdzv->script, host, host_name());
    return NULL;
}

/* The words from the first that differs from `other_line` to the last, with a value's option. */
static char *differing_words(const char *line, const char *other_line)
{
    AUTO_STRV struct strv words = strv_split(line, " ");
    AUTO_STRV struct strv other = strv_split(other_line, " ");
    size_t first = 0;
    size_t end = words.count;
    size_t other_end = other.count;
    while (first < MIN(end, other_end) && same_text(words.items[first], other.items[first]))
        first++;
    for (; first < MIN(end, other_end); end--)
        if (!same_text(words.items[end - 1], other.items[--other_end]))
            break;
    if (first == end)
        return xstrdup("nothing in that place");
    if (first > 0 && *words.items[first] != '-' && *words.items[first - 1] == '-')
        first--;
    AUTO_TEXT struct text text = {0};
    while (first < end)
        text_item(&text, " ", "%s", words.items[first++]);
    return xformat("'%.*s%s'", LONGEST_QUOTE, text.data, text.length > LONGEST_QUOTE ? "..." : "");
}

char *admission_compare_arguments(const struct rdzv_settings *rdzv, const json_t *node)
{
    json_auto_t *command = admission_command(rdzv);
    const char *our_line = json_string_value(json_object_get(command, "arguments"));
    const char *their_line = json_string_value(json_object_get(node, "arguments"));
    bool are_comparable = our_line && their_line && !differs(rdzv->script, node, "script");
    if (!are_comparable || same_text(our_line, their_line))
        return NULL;
    AUTO_FREE char *theirs = differing_words(their_line, our_line);
    AUTO_FREE char *ours = differing_words(our_line, their_line);
    return xformat("the script's arguments differ: %.64s has %s, but %s has %s",
                   field_text(node, "host"), theirs, host_name(), ours);
}

char *admission_compare_python(const struct rdzv_settings *rdzv, const json_t *node)
{
    if (!*field_text(node, "python") || !differs(rdzv->python, node, "python"))
        return NULL;
    return xformat("%.64s uses %.300s, but %s uses %.300s; if their packages differ, activate the "
                   "same environment on all nodes, or give --python",
                   field_text(node, "host"), field_text(node, "python"), host_name(), rdzv->python);
}
