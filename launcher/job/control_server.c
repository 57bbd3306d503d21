#include "launcher/job/control_server.h"

#include "base/abstract_socket.h"
#include "base/channel.h"
#include "launcher/process/supervisor.h"
#include "launcher/watch/stack_dump.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_CALLERS 32
#define RANKS_GONE_AFTER 1 /* seconds without a step */

struct caller {
    struct channel channel;
    struct fd_watch *watch; /* NULL for a free place */
    bool wants_stacks;
};

static struct {
    int listener;
    int spare; /* a descriptor to give up, so that stop works when there is none left */
    struct fd_watch *watch;
    struct caller callers[MOST_CALLERS];
    const char *state;
    double stepped_at;
    struct stacks stacks;
} control = {.spare = -1, .state = "starting", .stepped_at = -RANKS_GONE_AFTER};

static void keep_spare(void)
{
    if (control.spare < 0)
        control.spare = fcntl(control.listener, F_DUPFD_CLOEXEC, 0);
}

static void answer(struct caller *caller, const char *question)
{
    int fd = caller->channel.fd;
    if (strcmp(question, "stop") == 0) {
        if (!supervisor_stop_requests()->first)
            say_always("stopping, as gpulaunch stop asked");
        if (supervisor_stop_requests()->latest != SIGTERM)
            supervisor_request_stop();
        channel_send(fd, json_pack("{sb}", "stopping", true));
    } else if (strcmp(question, "stacks") == 0 &&
               loop_now() < control.stepped_at + RANKS_GONE_AFTER) {
        caller->wants_stacks = true;
    } else {
        bool between = strcmp(control.state, "running") == 0;
        channel_send(fd,
                     json_pack("{ss}", "state", between ? "ending or restarting" : control.state));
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
        keep_spare();
    }
}

static void on_call(void *unused)
{
    (void)unused;
    AUTO_CLOSE int fd = accept4(control.listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        close_at(&control.spare);
        fd = accept4(control.listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    }
    if (fd < 0 && errno != EAGAIN)
        loop_rest(control.watch);
    keep_spare();
    if (fd < 0 || abstract_peer(fd).uid != geteuid())
        return;
    for (struct caller *caller = control.callers; caller < control.callers + MOST_CALLERS;
         caller++) {
        if (!caller->watch) {
            *caller = (struct caller){{.fd = fd}, loop_watch(fd, on_question, caller), false};
            take_fd(&fd);
            return;
        }
    }
}

void control_open(const char *job_id)
{
    AUTO_FREE char *name = xformat(JOB_LOCK_PREFIX "%s", job_id);
    control.listener = abstract_bind(name);
    if (control.listener >= 0 && listen(control.listener, 128) == 0)
        control.watch = loop_watch(control.listener, on_call, NULL);
    keep_spare();
}

void control_set_state(const char *state)
{
    control.state = state;
}

void control_step(struct rank_watch *watch)
{
    control.stepped_at = loop_now();
    bool wanted = false;
    for (size_t i = 0; i < MOST_CALLERS; i++)
        wanted |= control.callers[i].wants_stacks;
    if (!wanted) {
        stacks_forget(&control.stacks);
        return;
    }
    AUTO_FREE char *text = stacks_gather(&control.stacks, watch);
    for (struct caller *caller = control.callers; text && caller < control.callers + MOST_CALLERS;
         caller++) {
        if (caller->wants_stacks)
            channel_send(caller->channel.fd, json_pack("{so}", "stacks", encode_text(text)));
        caller->wants_stacks = false;
    }
}
