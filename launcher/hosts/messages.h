/* Prints the messages of all hosts' launchers as those of one job. A text that several hosts say
 * within a moment is printed once, with their names unless all have said it. */
#pragma once

#include "launcher/config/config.h"

struct host_messages {
    struct host_message *items;
    size_t count;
};

/* Adds the names of these hosts. */
void hosts_describe(struct text *text, const struct host_list *list, const struct numbers *nodes);
/* `news` has the field "say". If `waits`, the other hosts get a moment to say the same. */
void host_messages_add(struct host_messages *messages, int node, json_t *news, bool waits);
/* Prints, in order, those that have waited long enough; or with `all`, every one. */
void host_messages_print(struct host_messages *messages, const struct host_list *list, bool all);
