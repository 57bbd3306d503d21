#include "launcher/file_timer.h"

#include "base/clock.h"
#include "base/proc.h"
#include "base/signals.h"
#include "launcher/console.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_TIMERS 65536

static void on_request(void *context)
{
    struct file_timer *timer = context;
    channel_fill(&timer->channel);
    for (json_t *request; (request = channel_next(&timer->channel)); json_decref(request)) {
        AUTO_FREE char *key =
            xformat("%lld %s", json_get_int(request, "pid"), json_get_text(request, "scope_id"));
        double expires = json_get_number(request, "expiration_time");
        json_object_del(timer->timers, key);
        if (expires <= 0 || json_get_int(request, "signal") <= 0 ||
            json_object_size(timer->timers) >= MOST_TIMERS)
            continue;
        /* On the job's clock, which neither a suspension nor a jump of the wall clock moves. */
        json_object_set_new(request, "due",
                            json_real(loop_now() + expires - clock_read(CLOCK_REALTIME)));
        json_object_set(timer->timers, key, request);
    }
}

void file_timer_open(struct file_timer *timer, char *const *env, const char *scratch)
{
    const char *enabled = env_get(env, "TORCHELASTIC_ENABLE_FILE_TIMER");
    const char *preset = env_get(env, "TORCHELASTIC_TIMER_FILE");
    if (!enabled || strcmp(enabled, "1") != 0 || (!preset && !scratch))
        return;
    AUTO_FREE char *path = preset ? xstrdup(preset) : xformat("%s/timers", scratch);
    struct stat info;
    if (lstat(path, &info) == 0 &&
        (S_ISFIFO(info.st_mode) || (S_ISREG(info.st_mode) && !info.st_size)))
        unlink(path);
    /* Open for writing too, so that a client's leaving is no end of file. */
    int fd = mkfifo(path, 0600) < 0 ? -1 : open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) {
        say_warning("cannot make the timer file '%s': %s; file timers will not work", path,
                    strerror(errno));
        return;
    }
    *timer = (struct file_timer){
        xstrdup(path), {.fd = fd}, loop_watch(fd, on_request, timer), json_object()};
}

/* The pid is a rank's word, so it is signalled only if it is the job's. */
static void expire(const json_t *request, struct watch_state *watch)
{
    size_t count;
    AUTO_FREE struct proc *job = proc_descendants(&count);
    for (const struct proc *proc = job; proc && proc < job + count; proc++) {
        if (proc->pid != json_get_int(request, "pid"))
            continue;
        const struct witness *who = NULL;
        for (size_t i = 0; i < watch->count; i++)
            if (watch->ranks->items[i].child.pid == proc->session)
                who = &watch->witnesses[i];
        int signal = (int)json_get_int(request, "signal");
        proc_signal(proc, signal);
        watch->sentence = (struct sentence){
            "hang", who,
            xformat("the file timer '%.100s' of pid %d expired, so it was sent %s",
                    json_get_text(request, "scope_id"), proc->pid, signal_name(signal).text),
            EXIT_TIMEOUT};
        return;
    }
}

void file_timer_step(struct file_timer *timer, struct watch_state *watch)
{
    const char *key;
    json_t *request;
    void *next;
    json_object_foreach_safe (timer->timers, next, key, request) {
        if (!watch->sentence.kind && !watch->death_seen &&
            json_get_number(request, "due") <= loop_now()) {
            expire(request, watch);
            json_object_del(timer->timers, key);
        }
    }
}

void file_timer_close(struct file_timer *timer)
{
    if (!timer->path)
        return;
    unlink(timer->path);
    free_at(&timer->path);
    loop_unwatch(&timer->watch);
    channel_close(&timer->channel);
    json_decref(timer->timers);
}
