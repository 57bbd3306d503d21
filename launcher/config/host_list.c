#include "launcher/config/host_list.h"

#include "base/parse.h"
#include "rendezvous/net.h"
#include "rendezvous/round.h"
#include "rendezvous/slurm.h"

#define MOST_SLOTS 4096

/* Ends `item` after the host's name, and returns what follows its colon, or NULL. */
static char *cut_name(char *item)
{
    char *at = strrchr(item, '@');
    char *colon = strchr(item, ':');
    if (!colon || address_parse(at ? at + 1 : item).any.sa_family == AF_INET6)
        return NULL;
    *colon = '\0';
    return colon + 1;
}

static char *expand(struct strv *names, const char *pattern, const struct host_list *hosts)
{
    if (!hostlist_expand(pattern, MAX_NODES - hosts->count, names))
        return xformat("'%.100s' is not a host, or a range of hosts such as gpu[01-16]; a job has "
                       "at most %d",
                       pattern, MAX_NODES);
    FOR_EACH (name, *names)
        if (!consists_of(*name, LETTERS DIGITS "._-+@:%") || is_one_of(*name, "-* @* *@") ||
            strstr(*name, "@-"))
            return xformat("'%.100s' is not the name of a host; write HOST or USER@HOST, and keep "
                           "ssh's options in ~/.ssh/config",
                           *name);
    return NULL;
}

static struct listed_host *find(const struct host_list *hosts, const char *name)
{
    FOR_EACH (host, *hosts)
        if (same_text(host->name, name))
            return host;
    return NULL;
}

static char *add_item(struct host_list *hosts, char *item)
{
    const char *gpus = cut_name(item);
    AUTO_STRV struct strv names = {0};
    char *problem = expand(&names, item, hosts);
    if (problem)
        return problem;
    if (gpus && !*gpus)
        return xformat("'%s:' names no GPUs; write HOST:0-3, or leave out the colon", item);
    FOR_EACH (name, names) {
        const struct listed_host *earlier = find(hosts, *name);
        if (earlier && !(earlier->gpus && gpus && !same_text(earlier->gpus, gpus)))
            return xformat("%s is named twice; name it once, or each time with other GPUs", *name);
        *APPEND(hosts->items, hosts->count) =
            (struct listed_host){xstrdup(*name), copy_or_null(gpus), 0};
    }
    return NULL;
}

char *host_list_parse(struct host_list *hosts, const char *typed)
{
    AUTO_FREE char *clean = parse_clean(typed);
    AUTO_STRV struct strv pieces = strv_split(clean, ", \t\r\n");
    /* The shell has split `--hosts gpu1, gpu2`, so a host would be taken as the script. */
    if (!pieces.count || is_one_of(clean, "*,"))
        return xstrdup("write a list with no spaces, such as gpu1,gpu2:0-3 or gpu[01-16]");
    AUTO_TEXT struct text item = {0};
    FOR_EACH (piece, pieces) {
        text_item(&item, ",", "%s", *piece);
        /* A comma inside brackets, or between a host's GPUs, does not end the item. */
        const char *next = piece[1];
        const char *bracket = strrchr(item.data, '[');
        bool is_gpu = strspn(or_empty(next), DIGITS) || starts_with(next, "GPU-");
        bool has_more_gpus =
            is_gpu && strchr(item.data, ':') && !strchr(next, ':') && gpu_list_continues(next);
        if (next && (has_more_gpus || (bracket && !strchr(bracket, ']'))))
            continue;
        char *problem = add_item(hosts, item.data);
        if (problem)
            return problem;
        text_free(&item);
    }
    return NULL;
}

/* The words after the host, or after its colon. As for Open MPI, max_slots counts only alone. */
static bool read_slots(const char *after_colon, char *const *words, int *slots)
{
    int most = 0;
    bool is_valid = !after_colon || parse_int(after_colon, 1, MOST_SLOTS, slots);
    for (; is_valid && *words; words += 2)
        is_valid = is_one_of(*words, "slots max_slots max-slots") &&
                   parse_int(words[1], 1, MOST_SLOTS, **words == 's' ? slots : &most);
    *slots = *slots ? *slots : most;
    return is_valid;
}

static char *add_line(struct host_list *hosts, const char *line)
{
    AUTO_FREE char *code = copy_until(line, "#");
    AUTO_FREE char *clean = parse_clean(code);
    AUTO_STRV struct strv words = strv_split(clean, " \t=");
    if (!words.count)
        return NULL;
    const char *after_colon = cut_name(*words.items);
    AUTO_STRV struct strv names = {0};
    int slots = 0;
    char *problem = expand(&names, *words.items, hosts);
    if (problem)
        return problem;
    if (!read_slots(after_colon, words.items + 1, &slots))
        return xformat("'%.100s' is not HOST, HOST slots=N or HOST:N, with N from 1 to %d", clean,
                       MOST_SLOTS);
    /* A scheduler's file, such as $PBS_NODEFILE, repeats a host for each rank. */
    FOR_EACH (name, names) {
        struct listed_host *earlier = find(hosts, *name);
        if (earlier)
            earlier->slots = MIN(MAX(earlier->slots, 1) + MAX(slots, 1), MOST_SLOTS + 1);
        else
            *APPEND(hosts->items, hosts->count) = (struct listed_host){xstrdup(*name), NULL, slots};
    }
    return NULL;
}

char *host_list_parse_file(struct host_list *hosts, const char *content)
{
    if (is_one_of(content, "\xff\xfe* \xfe\xff*"))
        return xstrdup("line 1: the file is in UTF-16; save it as UTF-8");
    for (int number = 1; *content; number++) {
        AUTO_FREE char *line = copy_until(content, "\r\n");
        AUTO_FREE char *problem = add_line(hosts, line);
        if (problem)
            return xformat("line %d: %s", number, problem);
        content += strlen(line);
        content += starts_with(content, "\r\n") ? 2 : *content != '\0';
    }
    return hosts->count ? NULL : xstrdup("it names no host; write one on each line");
}

void host_list_free(struct host_list *hosts)
{
    FOR_EACH (host, *hosts) {
        free(host->name);
        free(host->gpus);
    }
    free(hosts->items);
    *hosts = (struct host_list){0};
}
