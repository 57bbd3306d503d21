/* Work that may block for ever, on a thread that its caller can give up on. */
#pragma once

#include <stdbool.h>

struct task;

/* NULL if no thread can be started. */
struct task *task_start(void (*work)(void *), void *context);
/* The same, but without a thread the work is done at once. */
struct task *task_start_or_run(void (*work)(void *), void *context);
/* Blocks for at most `seconds`. Gives whether the work is done. */
bool task_wait(struct task *task, double seconds);
/* Does not wait. `release`, unless NULL, is called with the context once the work is done. `*task`
 * may be NULL. */
void task_drop(struct task **task, void (*release)(void *));
