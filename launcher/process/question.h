/* A helper that is started to answer a question. Several can run at the same time. */
#pragma once

#include "launcher/process/helper.h"

struct question {
    struct helper helper;
    const char *name; /* NULL unless it is open */
    bool stoppable;
    struct helper_spec spec; /* with the last request, to start it again if it is killed */
    struct strv env;
    json_t *request;
    int restarts;
    char *problem;   /* why it could not be started */
    double since;    /* when it was last asked something, by loop_now */
    double asked_at; /* the same, by clock_now */
    double seconds;  /* the total time that its answers took */
};

/* Takes ownership of `request`, which may be NULL. `question` must not move until it is closed. */
void question_open(struct question *question, const struct helper_spec *spec, json_t *request);
/* Sends another request, and takes ownership of it. */
void question_ask_more(struct question *question, json_t *request);
/* Waits for the message with this field, and gives the field. Fails on a crash, a stop signal, or
 * `timeout` seconds after it was asked. */
json_t *question_await(struct question *question, const char *field, double timeout,
                       struct error *err);
/* Awaits the field that is named like the helper, and closes the question. */
json_t *question_finish(struct question *question, double timeout, struct error *err);
/* Does nothing if it is zeroed or already closed. */
void question_close(struct question *question);
