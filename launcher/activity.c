#include "launcher/activity.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/tcp_sent.h"
#include "launcher/children.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FIRST_SAMPLE_AFTER 0.1
#define SAMPLE_EVERY 0.5
#define LEAST_RATE 50e3 /* bytes a second: half of a slow writer's, since its pace varies */
#define LEAST_CREDIT 0.75
#define LONGEST_PAUSE 30
#define SHORT_PAUSE 3
#define WORTH_A_SYNC (1 << 20)
#define LEAST_CPU_SHARE 0.1

/* None of these sees every way of writing, so the largest counts. */
enum counter { DIRTIED, POSITIONS, WRITTEN, SENT, COUNTERS };

struct activity_sample {
    pid_t pid;
    unsigned long long started;
    unsigned long long worked;
    double counters[COUNTERS];
    double moved; /* in all */
};

struct sockets {
    struct tcp_sent *items;
    size_t count;
    bool read;
};

static double field(const char *lines, const char *label, int base)
{
    const char *at = lines ? strstr(lines, label) : NULL;
    return at ? (double)strtoull(at + strlen(label), NULL, base) : 0;
}

static double sent_through(const char *link, struct sockets *sockets, bool only_web)
{
    if (!sockets->read)
        sockets->items = tcp_sent_read(&sockets->count);
    sockets->read = true;
    const struct tcp_sent *socket =
        tcp_sent_find(sockets->items, sockets->count, (unsigned)field(link, "socket:[", 10));
    bool counts = socket && (!only_web || socket->remote_port == 443 || socket->remote_port == 80);
    return counts ? (double)socket->bytes : 0;
}

/* Read from /proc alone, since the file's own disk may be the slow one. */
static double position_if_written(pid_t pid, const char *fd, const char *link)
{
    if (*link != '/' || (starts_with(link, "/dev/") && !starts_with(link, "/dev/shm/")))
        return 0;
    AUTO_FREE char *info = file_read("/proc/%d/fdinfo/%s", pid, fd);
    return ((int)field(info, "flags:", 8) & O_ACCMODE) == O_RDONLY ? 0 : field(info, "pos:", 10);
}

static struct activity_sample take_sample(const struct proc *proc, struct sockets *sockets,
                                          bool of_ranks)
{
    struct activity_sample sample = {proc->pid, proc->started, proc->worked, {0}, 0};
    AUTO_FREE char *io = file_read("/proc/%d/io", proc->pid);
    sample.counters[DIRTIED] = field(io, "\nwrite_bytes:", 10);
    sample.counters[WRITTEN] = of_ranks ? 0 : field(io, "wchar:", 10);
    AUTO_STRV struct strv fds = file_list("/proc/%d/fd", proc->pid);
    for (size_t i = 0; i < fds.count; i++) {
        AUTO_FREE char *link = file_link("/proc/%d/fd/%s", proc->pid, fds.items[i]);
        if (link && starts_with(link, "socket:"))
            sample.counters[SENT] += sent_through(link, sockets, of_ranks);
        else if (link)
            sample.counters[POSITIONS] += position_if_written(proc->pid, fds.items[i], link);
    }
    return sample;
}

static int by_pid(const void *a, const void *b)
{
    return ((const struct activity_sample *)a)->pid - ((const struct activity_sample *)b)->pid;
}

static struct activity_sample sample_before(const struct activity *activity,
                                            const struct activity_sample *now)
{
    if (activity->sampled_at == 0) {
        struct activity_sample first = *now;
        first.moved =
            activity->of_ranks ? 0 : later(now->counters[DIRTIED], now->counters[POSITIONS]);
        return first;
    }
    const struct activity_sample *before =
        bsearch(now, activity->samples, activity->count, sizeof *now, by_pid);
    if (before && before->started == now->started)
        return *before;
    /* It is new, but the files and sockets that it inherited are not. */
    return (struct activity_sample){
        .counters = {[POSITIONS] = now->counters[POSITIONS], [SENT] = now->counters[SENT]}};
}

static void sample_job(struct activity *activity, double seconds)
{
    size_t count;
    AUTO_FREE struct proc *job = children_list(true, &count);
    struct activity_sample *samples = xcalloc(count, sizeof *samples);
    struct sockets sockets = {0};
    double bytes = 0;
    double most = 0;
    double ticks = 0;
    for (size_t i = 0; i < count; i++) {
        samples[i] = take_sample(&job[i], &sockets, activity->of_ranks);
        struct activity_sample before = sample_before(activity, &samples[i]);
        double moved = 0;
        for (int counter = 0; counter < COUNTERS; counter++)
            moved = later(moved, samples[i].counters[counter] - before.counters[counter]);
        samples[i].moved = before.moved + moved;
        /* fsync moves no counter, for as long as the disk takes. */
        if (samples[i].moved >= WORTH_A_SYNC && proc_has_thread_in_kernel(job[i].pid))
            moved = later(moved, 2 * LEAST_RATE * seconds);
        activity->writer =
            moved > later(most, LEAST_RATE * seconds) ? job[i].pid : activity->writer;
        most = later(most, moved);
        bytes += moved;
        ticks += later(0, (double)samples[i].worked - (double)before.worked);
    }
    qsort(samples, count, sizeof *samples, by_pid);
    free(sockets.items);
    free(activity->samples);
    activity->samples = samples;
    activity->count = count;
    activity->credit =
        earlier(LONGEST_PAUSE, later(0, activity->credit - seconds) + (bytes / LEAST_RATE));
    activity->short_credit =
        earlier(SHORT_PAUSE, later(0, activity->short_credit - seconds) + (bytes / LEAST_RATE));
    activity->writing = activity->credit >= LEAST_CREDIT;
    activity->writing_now = activity->short_credit >= LEAST_CREDIT;
    activity->computing = ticks > LEAST_CPU_SHARE * seconds * (double)sysconf(_SC_CLK_TCK);
}

void activity_step(struct activity *activity, bool of_ranks, double now)
{
    if (activity->began == 0) {
        activity->began = now;
        activity->of_ranks = of_ranks;
    }
    bool first = activity->sampled_at == 0;
    if (now < (first ? activity->began + FIRST_SAMPLE_AFTER : activity->sampled_at + SAMPLE_EVERY))
        return;
    sample_job(activity, first ? SAMPLE_EVERY : now - activity->sampled_at);
    activity->sampled_at = now;
}

void activity_free(struct activity *activity)
{
    free_at(&activity->samples);
}
