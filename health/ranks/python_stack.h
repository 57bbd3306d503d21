/* Reads a Python stack as the hook sends it: {"file", "line", "function", "code"}, outermost
 * first. It comes from a rank, so it may contain anything. The stacks that faulthandler and py-spy
 * print are converted to the same form. */
#pragma once

#include "base/json.h"

/* The collective that the stack waits in, "backward", or NULL. */
const char *stack_collective(const json_t *frames);
bool stack_in_barrier(const json_t *frames);
/* The only wait for the GPU in which a thread may sleep: that of an event made with `blocking`. */
bool stack_in_synchronize(const json_t *frames);
bool stack_at_sleep(const json_t *frames);
bool stack_in_data_loader(const json_t *frames);
bool stack_in_debugger(const json_t *frames);
/* Adds a line for each of the user's innermost `most` frames. Of the libraries' frames it adds only
 * those that say where a trainer's loop is, and the innermost. */
void stack_describe(struct text *text, const json_t *frames, int most);
/* Fills in the "code" of the user's frames, from their files. */
void stack_add_code(json_t *frames);
/* From what faulthandler prints: {"signal", "stack", "in_main", "in_python"}. The last two say
 * whether the main thread got the signal, or any that Python knows. The stack is that of the thread
 * that got it, or the main thread's if that one runs no Python. */
json_t *stack_parse_crash(const char *dump);
/* The helper that reads a stack from outside its process, with py-spy. A hung driver can block
 * whoever reads that process's memory, so the supervisor does not do it. It receives {"pid"}, and
 * sends {"stack"}, or {"problem"} with a reason for the user. */
int py_spy_helper_main(void);
