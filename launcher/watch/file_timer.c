#include "launcher/watch/file_timer.h"

#define MOST_TIMERS 65536
/* In seconds. */
#define TIME_TO_MAKE 5
#define TIME_TO_REMOVE 1
#define CHECK_EVERY 1

static void on_requests(struct conn *conn)
{
    json_t *timers = conn->context;
    for (json_t *request; (request = channel_next(&conn->channel)); json_decref(request)) {
        AUTO_FREE char *key =
            xformat("%lld %s", field_int(request, "pid"), field_text(request, "scope_id"));
        json_object_del(timers, key);
        double expires = field_number(request, "expiration_time");
        bool sets_one = expires > 0 && field_int(request, "signal") > 0;
        if (!sets_one || json_object_size(timers) >= MOST_TIMERS)
            continue;
        /* By loop_now, so Ctrl-Z and changes of the wall clock do not affect it. */
        double due = loop_now() + expires - clock_read(CLOCK_REALTIME);
        json_object_set_new(request, "due", json_real(due));
        json_object_set(timers, key, request);
    }
}

static void keep_fifo(void *context)
{
    struct file_timer *fifo = context;
    if (fifo->is_closing) {
        unlink(fifo->path);
        return;
    }
    bool is_first = fifo->keeper.every == 0;
    struct stat info;
    if (lstat(fifo->path, &info) == 0) {
        if (!is_first)
            return;
        if (S_ISFIFO(info.st_mode) || (S_ISREG(info.st_mode) && !info.st_size))
            unlink(fifo->path);
    }
    /* It is opened for writing too, so that we get no EOF when a client closes it. */
    int fd = mkfifo(fifo->path, 0600) < 0 ? -1 : open(fifo->path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (fd >= 0) {
        fifo->keeper.every = CHECK_EVERY;
        fd = atomic_exchange(&fifo->fd, fd);
        close_at(&fd);
    } else if (is_first) {
        fifo->problem = errno;
    }
}

static void release_fifo(void *context)
{
    struct file_timer *fifo = context;
    close_at(&(int){fifo->fd});
    free(fifo->path);
    json_decref(fifo->timers);
}

struct file_timer *file_timer_open(struct plan *plan)
{
    char *const *env = plan->config->env;
    const char *preset = env_get(env, "TORCHELASTIC_TIMER_FILE");
    bool is_enabled = same_text(env_get(env, "TORCHELASTIC_ENABLE_FILE_TIMER"), "1");
    if (!is_enabled || (!preset && !plan->tmpdir))
        return NULL;
    char *path = preset ? xstrdup(preset) : xformat("%s/timers", plan->tmpdir);
    struct file_timer *fifo = xcalloc(1, sizeof *fifo);
    *fifo = (struct file_timer){
        {.work = keep_fifo, .release = release_fifo}, path, .fd = -1, .timers = json_object()};
    blocking_run(&fifo->keeper);
    int problem = blocking_await(&fifo->keeper, TIME_TO_MAKE) ? fifo->problem : ETIMEDOUT;
    if (problem) {
        say_warning("cannot make the timer file '%s': %s; file timers will not work", path,
                    strerror(problem));
        blocking_drop(fifo);
        return NULL;
    }
    plan->timer_file = path;
    return fifo;
}

void file_timer_step(struct file_timer *fifo, struct rank_watch *watch)
{
    if (!fifo || watch->abort_reason.kind || watch->death_seen)
        return;
    static const struct conn_kind kind = {sizeof(struct conn), .received = on_requests};
    int fd = atomic_exchange(&fifo->fd, -1);
    if (fd >= 0) {
        conn_close(fifo->conn);
        fifo->conn = conn_open(fd, &kind, fifo->timers);
    }

    const char *key;
    json_t *request;
    void *next;
    json_object_foreach_safe (fifo->timers, next, key, request) {
        if (field_number(request, "due") > loop_now())
            continue;
        /* The pid comes from a rank, so it is signalled only if it belongs to the job. */
        pid_t pid = (pid_t)field_int(request, "pid");
        const struct job_process *owner = snapshot_find(children_snapshot(), pid);
        if (!owner) {
            json_object_del(fifo->timers, key);
            continue;
        }
        int rank = -1;
        FOR_EACH (candidate, *watch->ranks)
            if (candidate->process.pid == owner->proc.session)
                rank = candidate->number;
        int signal = (int)field_int(request, "signal");
        proc_signal(&owner->proc, signal);
        watch_abort(watch, CAUSE_HANG, rank,
                    "the file timer '%.100s' of pid %d expired, so it was sent %s",
                    field_text(request, "scope_id"), pid, signal_name(signal).text);
        return;
    }
}

void file_timer_close(struct file_timer *fifo)
{
    if (!fifo)
        return;
    fifo->is_closing = true;
    blocking_run(&fifo->keeper);
    blocking_await(&fifo->keeper, TIME_TO_REMOVE);
    conn_close(fifo->conn);
    blocking_drop(fifo);
}
