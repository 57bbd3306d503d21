/* A child process for work that might hang: this executable again, or one of our scripts on the
 * ranks' Python. It sends messages on a channel, and the end of its output is kept. */
#pragma once

#include "base/conn.h"
#include "launcher/process/children.h"

#define HELPER_RESTARTS 2 /* of one that is killed before it has answered */

struct helper_spec {
    const char *name;
    enum scope scope;
    const char *python; /* with `source`; NULL for this executable */
    const char *source;
    char *const *env;
    int socket; /* becomes its descriptor 4; 0 for none */
};

struct helper {
    struct child child;
    struct conn *link;    /* NULL unless the helper is open */
    struct conn *printed; /* its standard output and error */
    struct text output;
    double heard_at; /* when its last message came, by clock_now */
};

/* `helper` must stay in place until helper_close, which a zeroed or failed one also accepts. */
int helper_start(struct helper *helper, const struct helper_spec *spec, struct error *err);
/* Takes ownership of `message`. It never blocks, and does nothing if the helper is gone. */
void helper_send(struct helper *helper, json_t *message);
/* The next message, or NULL. Once the process has ended, NULL means that no more will come. */
json_t *helper_next(struct helper *helper);
/* Whether someone else killed it. Unlike a crash, that says nothing about its work. */
bool helper_was_killed(const struct helper *helper);
/* How it ended, with its last line of output. */
char *helper_describe_end(const struct helper *helper);
/* Kills it, without waiting. */
void helper_close(struct helper *helper);

/* A helper that is started to answer a question. Several can run at the same time. */
struct question {
    struct helper helper;
    const char *name; /* NULL unless it is open */
    bool stoppable;
    struct helper_spec spec; /* with the request, to start it again if it is killed */
    struct strv env;
    json_t *request;
    int restarts;
    struct error problem; /* why it could not be started, or zero */
    double since;         /* when its helper was started, by loop_now */
    double asked_at;      /* the same, by clock_now */
    double seconds;       /* the total time that its answers took */
};

/* Takes ownership of `request`, which may be NULL. `question` must not move until it is closed. */
void question_open(struct question *question, const struct helper_spec *spec, json_t *request);
/* Waits for the message with this field, and returns the field. Fails on a crash, a stop signal, or
 * `timeout` seconds after it was asked. */
json_t *question_await(struct question *question, const char *field, double timeout,
                       struct error *err);
/* Awaits the field that is named like the helper, and closes the question. */
json_t *question_finish(struct question *question, double timeout, struct error *err);
/* Does nothing if it is zeroed or already closed. */
void question_close(struct question *question);
