#include "launcher/watch/file_timer.h"

#include "base/clock.h"
#include "base/shared_server.h"
#include "base/signals.h"
#include "launcher/console/messages.h"
#include "launcher/process/file_task.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_TIMERS 65536
#define SECONDS_TO_ANSWER 5

static void on_request(void *context)
{
    struct file_timer *timer = context;
    channel_fill(&timer->channel);
    for (json_t *request; (request = channel_next(&timer->channel)); json_decref(request)) {
        AUTO_FREE char *key =
            xformat("%lld %s", field_int(request, "pid"), field_text(request, "scope_id"));
        double expires = field_number(request, "expiration_time");
        json_object_del(timer->timers, key);
        if (expires <= 0 || field_int(request, "signal") <= 0 ||
            json_object_size(timer->timers) >= MOST_TIMERS)
            continue;
        /* On the job's clock, which neither a suspension nor a jump of the wall clock moves. */
        json_object_set_new(request, "due",
                            json_real(loop_now() + expires - clock_read(CLOCK_REALTIME)));
        json_object_set(timer->timers, key, request);
    }
}

struct fifo {
    char *path;
    bool is_open; /* already, so it is made again only if it is missing */
    int fd;
    int cause;
};

static void make_fifo(void *context)
{
    struct fifo *fifo = context;
    struct stat info;
    bool exists = lstat(fifo->path, &info) == 0;
    if (exists && fifo->is_open)
        return;
    if (exists && (S_ISFIFO(info.st_mode) || (S_ISREG(info.st_mode) && !info.st_size)))
        unlink(fifo->path);
    /* Open for writing too, so that a client's leaving is no end of file. */
    if (mkfifo(fifo->path, 0600) == 0)
        fifo->fd = open(fifo->path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    fifo->cause = errno;
}

static void free_fifo(void *context)
{
    struct fifo *fifo = context;
    close_at(&fifo->fd);
    free(fifo->path);
    free(fifo);
}

static void begin_making(struct file_timer *timer, const char *path)
{
    timer->fifo = xcalloc(1, sizeof *timer->fifo);
    *timer->fifo = (struct fifo){xstrdup(path), timer->watch != NULL, -1, 0};
    timer->making = task_start_or_run(make_fifo, timer->fifo);
    timer->next_check = loop_now() + 1;
}

static void close_channel(struct file_timer *timer)
{
    loop_unwatch(&timer->watch);
    channel_close(&timer->channel);
}

static void finish_making(struct file_timer *timer)
{
    if (timer->fifo->fd >= 0) {
        close_channel(timer);
        timer->channel = (struct channel){.fd = take_fd(&timer->fifo->fd)};
        timer->watch = loop_watch(timer->channel.fd, on_request, timer);
    }
    task_drop(&timer->making, free_fifo);
}

void file_timer_open(struct file_timer *timer, char *const *env, const char *tmpdir)
{
    const char *enabled = env_get(env, "TORCHELASTIC_ENABLE_FILE_TIMER");
    const char *preset = env_get(env, "TORCHELASTIC_TIMER_FILE");
    if (!enabled || strcmp(enabled, "1") != 0 || (!preset && !tmpdir))
        return;
    AUTO_FREE char *path = preset ? xstrdup(preset) : xformat("%s/timers", tmpdir);
    timer->channel.fd = -1;
    begin_making(timer, path);
    bool answered = file_task_await(timer->making, SECONDS_TO_ANSWER);
    if (!answered || timer->fifo->fd < 0) {
        say_warning("cannot make the timer file '%s': %s; file timers will not work", path,
                    strerror(answered ? timer->fifo->cause : ETIMEDOUT));
        task_drop(&timer->making, free_fifo);
        return;
    }
    finish_making(timer);
    timer->path = xstrdup(path);
    timer->timers = json_object();
}

/* The pid is a rank's word, so it is signalled only if it is the job's. */
static void expire(const json_t *request, struct rank_watch *watch)
{
    size_t count;
    AUTO_FREE struct proc *job = job_descendants(&count);
    for (const struct proc *proc = job; proc && proc < job + count; proc++) {
        if (proc->pid != field_int(request, "pid"))
            continue;
        const struct rank_state *who = NULL;
        for (size_t i = 0; i < watch->count; i++)
            if (watch->ranks->items[i].child.pid == proc->session)
                who = &watch->states[i];
        int signal = (int)field_int(request, "signal");
        proc_signal(proc, signal);
        watch->abort_reason = (struct abort_reason){
            "hang", who,
            xformat("the file timer '%.100s' of pid %d expired, so it was sent %s",
                    field_text(request, "scope_id"), proc->pid, signal_name(signal).text),
            EXIT_TIMEOUT};
        return;
    }
}

void file_timer_step(struct file_timer *timer, struct rank_watch *watch)
{
    const char *key;
    json_t *request;
    void *next;
    if (timer->making && task_wait(timer->making, 0))
        finish_making(timer);
    if (timer->path && !timer->making && loop_now() >= timer->next_check)
        begin_making(timer, timer->path);
    json_object_foreach_safe (timer->timers, next, key, request) {
        if (!watch->abort_reason.kind && !watch->death_seen &&
            field_number(request, "due") <= loop_now()) {
            expire(request, watch);
            json_object_del(timer->timers, key);
        }
    }
}

static char *remove_fifo(char *const *args)
{
    unlink(args[0]);
    return NULL;
}

void file_timer_close(struct file_timer *timer)
{
    if (!timer->path)
        return;
    if (!timer->making || task_wait(timer->making, 0.1))
        free(file_task_run(remove_fifo, (const char *[]){timer->path, NULL}));
    task_drop(&timer->making, free_fifo);
    free_at(&timer->path);
    close_channel(timer);
    json_decref(timer->timers);
}
