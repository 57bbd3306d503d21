/* Says in words where each rank is, and which calls the ranks made in different ways. It does no
 * I/O, and takes linear time.
 *
 * A rank's "recorded" object, from torch's flight recorder, has "collectives": the last that have
 * completed and the first that have not, by a key that all members share, as {"number", "kind",
 * "sizes", "elements", "dtype"}. If the recorder has any call on NCCL, "pending" says whether one
 * has not completed. */
#pragma once

#include "health/ranks/evidence.h"

/* Adds the ranks, grouped by place. The group of `named`, which may be NULL, is shown however many
 * groups there are. */
void places_describe(struct text *text, const struct evidence *all, const struct rank *named);
/* Adds what one rank does, and its stacks. */
void places_add_place(struct text *text, const struct rank *rank);
/* Adds "TYPE: TEXT", cut to that many lines and columns. */
void places_add_exception(struct text *text, const json_t *exception, int lines, int width);
void places_add_lines(struct text *text, const char *raw, int lines, int width);
/* Adds a line, and returns true, if a rank has stopped training while one waits in its next step.
 * `calls_differ`: the ranks are known to wait in different collectives. */
bool places_add_uneven_steps(struct text *text, const struct evidence *all, bool calls_differ);
/* If the flight recorders show a collective that the ranks called in different ways, adds a
 * "cause:" and a "next:" line, and else `otherwise`. Returns the one rank whose call differs from
 * those of two or more that agree, or NULL. */
const struct rank *places_add_advice(struct text *text, const struct evidence *all,
                                     const char *otherwise);
