/* The hosts of --hosts and --hostfile. It does no I/O. */
#pragma once

#include "base/text.h"

struct host_list {
    struct listed_host {
        char *name; /* as ssh takes it; no part of it begins with a dash */
        char *gpus; /* as for --gpus, or NULL */
        int slots;  /* the number of ranks, or 0 */
    } *items;
    size_t count;
};

/* Both return NULL, or else why the text is not valid. The caller frees the list in either case. */
char *host_list_parse(struct host_list *hosts, const char *typed);
char *host_list_parse_file(struct host_list *hosts, const char *content);
void host_list_free(struct host_list *hosts);
