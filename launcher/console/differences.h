/* Shortens the rows of a list so that what tells them apart stays, as for the commands of a sweep.
 */
#pragma once

#include "base/json.h"

#define AUTO_DIFFERENCES __attribute__((cleanup(differences_free)))

struct differences {
    struct strv *rows; /* the words of each, quoted and safe to print */
    size_t count;
    bool has_commands;
    json_t *counts; /* by the script's name, how many rows have each word */
};

void differences_add_command(struct differences *differences, const struct strv *command);
void differences_add_text(struct differences *differences, const char *text);
/* That row in at most `columns`, with "..." for what is left out. Call it once all are added. */
char *differences_fit(const struct differences *differences, size_t row, size_t columns);
void differences_free(struct differences *differences);
