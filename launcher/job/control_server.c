#include "launcher/job/control_server.h"

#include "base/abstract_socket.h"
#include "base/channel.h"
#include "launcher/process/supervisor.h"
#include "launcher/watch/stack_dump.h"

#include <sys/socket.h>

#define MOST_CALLERS 32
#define RANKS_GONE_AFTER 1 /* seconds without a step */

struct caller {
    struct control *control;
    struct channel channel;
    struct fd_watch *watch; /* NULL for a free place */
    bool wants_stacks;
};

struct control {
    struct listener listener;
    struct fd_watch *watch;
    struct caller callers[MOST_CALLERS];
    enum job_state state;
    double stepped_at;
    struct stacks stacks;
};

static void answer(struct caller *caller, const char *question)
{
    const struct control *control = caller->control;
    int fd = caller->channel.fd;
    if (strcmp(question, "stop") == 0) {
        if (!supervisor_stop_requests()->first)
            say_always("stopping, as gpulaunch stop asked");
        if (supervisor_stop_requests()->latest != SIGTERM)
            supervisor_request_stop();
        channel_send(fd, json_pack("{sb}", "stopping", true));
    } else if (strcmp(question, "stacks") == 0 &&
               loop_now() < control->stepped_at + RANKS_GONE_AFTER) {
        caller->wants_stacks = true;
    } else {
        bool between = control->state == JOB_RUNNING;
        channel_send(fd,
                     json_pack("{ss}", "state",
                               between ? "ending or restarting" : job_states[control->state].name));
    }
}

static void on_question(void *context)
{
    struct caller *caller = context;
    int length = channel_fill(&caller->channel);
    for (json_t *message; (message = channel_next(&caller->channel)); json_decref(message))
        answer(caller, field_text(message, "ask"));
    if (length == 0) {
        loop_unwatch(&caller->watch);
        channel_close(&caller->channel);
        caller->wants_stacks = false;
        listener_keep_spare(&caller->control->listener);
    }
}

static void on_call(void *context)
{
    struct control *control = context;
    AUTO_CLOSE int fd = loop_accept(control->watch, &control->listener);
    for (struct caller *caller = control->callers;
         fd >= 0 && caller < control->callers + MOST_CALLERS; caller++) {
        if (!caller->watch) {
            *caller =
                (struct caller){control, {.fd = fd}, loop_watch(fd, on_question, caller), false};
            take_fd(&fd);
        }
    }
}

struct control *control_open(const char *job_id)
{
    struct control *control = xcalloc(1, sizeof *control);
    AUTO_FREE char *name = xformat(JOB_LOCK_PREFIX "%s", job_id);
    control->listener = listener_open(abstract_bind(name));
    control->stepped_at = -RANKS_GONE_AFTER;
    if (listen(control->listener.fd, 128) == 0)
        control->watch = loop_watch(control->listener.fd, on_call, control);
    return control;
}

void control_set_state(struct control *control, enum job_state state)
{
    control->state = state;
}

void control_step(struct control *control, struct rank_watch *watch)
{
    control->stepped_at = loop_now();
    bool wanted = false;
    for (size_t i = 0; i < MOST_CALLERS; i++)
        wanted |= control->callers[i].wants_stacks;
    if (!wanted) {
        stacks_forget(&control->stacks);
        return;
    }
    AUTO_FREE char *text = stacks_gather(&control->stacks, watch);
    for (struct caller *caller = control->callers; text && caller < control->callers + MOST_CALLERS;
         caller++) {
        if (caller->wants_stacks)
            channel_send(caller->channel.fd, json_pack("{so}", "stacks", encode_text(text)));
        caller->wants_stacks = false;
    }
}
