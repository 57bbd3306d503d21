/* What the hosts have to say, with each text only once, however many of them say it. */
#pragma once

#include "launcher/console/console.h"

struct notes {
    struct note *items;
    size_t count;
};

void notes_add(struct notes *notes, const char *host, enum style style, const char *text);
/* Prints and removes them in order, with the hosts' names unless all `hosts` have said it. Unless
 * `at_once`, the other hosts get a moment to say the same. */
void notes_print(struct notes *notes, size_t hosts, bool at_once);
/* Rows with the names beside the texts. Each line begins with a newline. */
char *notes_table(const struct notes *notes);
