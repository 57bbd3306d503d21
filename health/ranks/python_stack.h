/* Reads a Python stack as the hook sends it: {"file", "line", "function", "code"}, outermost
 * first. It comes from a rank, so it may contain anything. */
#pragma once

#include "base/json.h"
#include "base/text.h"

/* The collective that the stack waits in, "backward", or NULL. */
const char *stack_collective(const json_t *frames);
bool stack_in_debugger(const json_t *frames);
/* Adds a line for each of the user's innermost `most` frames, and one for the library that they
 * called into. */
void stack_describe(struct text *text, const json_t *frames, size_t most);
