/* The server of torchrun's file timers: with TORCHELASTIC_ENABLE_FILE_TIMER=1, a rank writes
 * {"pid", "scope_id", "expiration_time", "signal"} to a FIFO, and gets that signal if it has not
 * released the timer in time. */
#pragma once

#include "base/blocking.h"
#include "launcher/watch/rank_watch.h"

/* The keeper makes the FIFO, and makes it again if a cleaner has removed it. */
struct file_timer {
    struct blocking keeper;
    char *path;
    atomic_int fd; /* of a new FIFO, until the loop takes it */
    int problem;   /* why the first one could not be made */
    atomic_bool is_closing;
    /* These are not for the keeper's thread. */
    struct conn *conn;
    json_t *timers; /* the requests that have set one, by pid and scope */
};

/* Fills in the plan's timer_file. Returns NULL if timers are off; a failure is a warning. */
struct file_timer *file_timer_open(struct plan *plan);
/* Signals the owner of an expired timer, and ends the attempt. This and the next take NULL. */
void file_timer_step(struct file_timer *fifo, struct rank_watch *watch);
void file_timer_close(struct file_timer *fifo);
