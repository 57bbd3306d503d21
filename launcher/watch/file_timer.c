#include "launcher/watch/file_timer.h"

#include "base/shared_server.h"
#include "base/signals.h"
#include "launcher/process/file_task.h"

#define MOST_TIMERS 65536
#define SECONDS_TO_ANSWER 5

struct timer {
    pid_t pid;
    char *scope;
    int signal;
    double due; /* by loop_now, so Ctrl-Z and changes of the wall clock do not affect it */
};

static void remove_timer(struct file_timer *timer, size_t i)
{
    free(timer->timers[i].scope);
    timer->timers[i] = timer->timers[--timer->count];
}

static void on_request(void *context)
{
    struct file_timer *timer = context;
    channel_fill(&timer->channel);
    for (json_t *request; (request = channel_next(&timer->channel)); json_decref(request)) {
        pid_t pid = (pid_t)field_int(request, "pid");
        const char *scope = field_text(request, "scope_id");
        int signal = (int)field_int(request, "signal");
        double expires = field_number(request, "expiration_time");
        for (size_t i = timer->count; i-- > 0;)
            if (timer->timers[i].pid == pid && strcmp(timer->timers[i].scope, scope) == 0)
                remove_timer(timer, i);
        if (expires > 0 && signal > 0 && timer->count < MOST_TIMERS)
            *APPEND(timer->timers, timer->count) = (struct timer){
                pid, xstrdup(scope), signal, loop_now() + expires - clock_read(CLOCK_REALTIME)};
    }
}

struct fifo {
    char *path;
    bool is_open; /* if so, it is made again only if it is missing */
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
    /* Open for writing too, so that we get no EOF when a client closes it. */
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
}

/* The pid comes from a rank, so it is signalled only if it belongs to the job. */
static void expire(const struct timer *timer, struct rank_watch *watch)
{
    AUTO_PROCS struct procs job = job_descendants();
    for (size_t i = 0; i < job.count; i++) {
        if (job.items[i].pid != timer->pid)
            continue;
        int rank = -1;
        for (size_t j = 0; j < watch->count; j++)
            if (watch->ranks->items[j].child.pid == job.items[i].session)
                rank = watch->states[j].rank;
        proc_signal(&job.items[i], timer->signal);
        watch_abort(watch, CAUSE_HANG, rank,
                    "the file timer '%.100s' of pid %d expired, so it was sent %s", timer->scope,
                    timer->pid, signal_name(timer->signal).text);
    }
}

void file_timer_step(struct file_timer *timer, struct rank_watch *watch)
{
    if (timer->making && task_wait(timer->making, 0))
        finish_making(timer);
    if (timer->path && !timer->making && loop_now() >= timer->next_check)
        begin_making(timer, timer->path);
    for (size_t i = timer->count; i-- > 0;) {
        if (!watch->abort_reason.kind && !watch->death_seen && timer->timers[i].due <= loop_now()) {
            expire(&timer->timers[i], watch);
            remove_timer(timer, i);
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
    while (timer->count)
        remove_timer(timer, 0);
    free(timer->timers);
}
