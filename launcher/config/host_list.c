#include "launcher/config/host_list.h"

#include "base/parse.h"
#include "launcher/config/options.h"
#include "rendezvous/net.h"
#include "rendezvous/round.h"
#include "rendezvous/slurm.h"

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

/* A scheduler's file, such as $PBS_NODEFILE, repeats a host for each rank. */
static char *add(struct host_list *hosts, struct listed_host given, bool is_file)
{
    AUTO_STRV struct strv names = {0};
    if (!hostlist_expand(given.name, MAX_NODES - hosts->count, &names))
        return xformat("'%.100s' is not a host, or a range of hosts such as gpu[01-16]; a job has "
                       "at most %d",
                       given.name, MAX_NODES);
    FOR_EACH (name, names) {
        if (!consists_of(*name, LETTERS DIGITS "._-+@:%") || is_one_of(*name, "-* @* *@") ||
            strstr(*name, "@-"))
            return xformat("'%.100s' is not the name of a host; write HOST or USER@HOST, and keep "
                           "ssh's options in ~/.ssh/config",
                           *name);
        struct listed_host *earlier = NULL;
        FOR_EACH (host, *hosts)
            if (same_text(host->name, *name))
                earlier = host;
        if (earlier && is_file)
            earlier->slots = MIN(MAX(earlier->slots, 1) + MAX(given.slots, 1), MAX_LOCAL_RANKS + 1);
        else if (earlier && (!earlier->gpus || !given.gpus || same_text(earlier->gpus, given.gpus)))
            return xformat("%s is named twice; name it once, or each time with other GPUs", *name);
        else
            *APPEND(hosts->items, hosts->count) =
                (struct listed_host){xstrdup(*name), copy_or_null(given.gpus), given.slots};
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
        char *gpus = cut_name(item.data);
        if (same_text(gpus, ""))
            return xformat("'%s:' names no GPUs; write HOST:0-3, or leave out the colon",
                           item.data);
        char *problem = add(hosts, (struct listed_host){item.data, gpus, 0}, false);
        if (problem)
            return problem;
        text_free(&item);
    }
    return NULL;
}

/* As for Open MPI, max_slots counts only alone. */
static char *add_line(struct host_list *hosts, const char *line)
{
    AUTO_FREE char *code = copy_until(line, "#");
    AUTO_FREE char *clean = parse_clean(code);
    AUTO_STRV struct strv words = strv_split(clean, " \t=");
    if (!words.count)
        return NULL;
    const char *after_colon = cut_name(*words.items);
    int slots = 0;
    int most = 0;
    bool is_valid = !after_colon || parse_int(after_colon, 1, MAX_LOCAL_RANKS, &slots);
    for (char **word = words.items + 1; is_valid && *word; word += 2)
        is_valid = is_one_of(*word, "slots max_slots max-slots") &&
                   parse_int(word[1], 1, MAX_LOCAL_RANKS, **word == 's' ? &slots : &most);
    if (!is_valid)
        return xformat("'%.100s' is not HOST, HOST slots=N or HOST:N, with N from 1 to %d", clean,
                       MAX_LOCAL_RANKS);
    return add(hosts, (struct listed_host){*words.items, NULL, slots ? slots : most}, true);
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
