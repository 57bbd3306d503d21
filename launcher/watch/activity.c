#include "launcher/watch/activity.h"

#include "base/file.h"
#include "launcher/process/children.h"

#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#define FIRST_SAMPLE_AFTER 0.1
#define SAMPLE_EVERY 0.5
#define LEAST_RATE 50e3 /* bytes a second: half of a slow writer's rate, which varies */
#define LEAST_CREDIT 0.75
#define LONGEST_PAUSE 30
#define LARGE_WRITE (1 << 20)
#define LEAST_CPU_SHARE 0.1
#define OPEN_FOR_SENDING (1U << 1 | 1U << 8) /* ESTABLISHED and CLOSE_WAIT */

struct tcp_sent {
    unsigned inode;
    int remote_port;
    uint64_t bytes;
};

static struct tcp_sent parse(struct nlmsghdr *header)
{
    struct inet_diag_msg *message = NLMSG_DATA(header);
    struct tcp_info info = {0};
    size_t left = header->nlmsg_len - NLMSG_LENGTH(sizeof *message);
    for (char *at = (char *)(message + 1); left >= sizeof(struct rtattr);) {
        struct rtattr *field = (struct rtattr *)at;
        size_t size = RTA_ALIGN(field->rta_len);
        if (size < sizeof *field || size > left)
            break;
        if (field->rta_type == INET_DIAG_INFO)
            memcpy(&info, field + 1,
                   size - sizeof *field < sizeof info ? size - sizeof *field : sizeof info);
        at += size;
        left -= size;
    }
    return (struct tcp_sent){message->idiag_inode, ntohs(message->id.idiag_dport),
                             info.tcpi_bytes_acked};
}

static void read_family(unsigned char family, struct tcp_sent **all, size_t *count)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 request;
    } question = {
        {.nlmsg_len = sizeof question,
         .nlmsg_type = SOCK_DIAG_BY_FAMILY,
         .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
        {.sdiag_family = family,
         .sdiag_protocol = IPPROTO_TCP,
         .idiag_ext = 1 << (INET_DIAG_INFO - 1),
         .idiag_states = OPEN_FOR_SENDING},
    };
    AUTO_CLOSE int fd =
        socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    if (fd < 0 || send(fd, &question, sizeof question, 0) < 0)
        return;
    _Alignas(struct nlmsghdr) char bytes[32768];
    for (ssize_t length; (length = recv(fd, bytes, sizeof bytes, 0)) > 0;) {
        for (size_t at = 0; at + sizeof(struct nlmsghdr) <= (size_t)length;) {
            struct nlmsghdr *header = (struct nlmsghdr *)(bytes + at);
            if (header->nlmsg_type != SOCK_DIAG_BY_FAMILY)
                return;
            *APPEND(*all, *count) = parse(header);
            at += NLMSG_ALIGN(header->nlmsg_len);
        }
    }
}

static int by_inode(const void *a, const void *b)
{
    unsigned first = ((const struct tcp_sent *)a)->inode;
    unsigned second = ((const struct tcp_sent *)b)->inode;
    return (first > second) - (first < second);
}

/* Sorted by inode. Empty if the kernel does not support the query. */
static struct tcp_sent *tcp_sent_read(size_t *count)
{
    struct tcp_sent *all = NULL;
    *count = 0;
    read_family(AF_INET, &all, count);
    read_family(AF_INET6, &all, count);
    if (all)
        qsort(all, *count, sizeof *all, by_inode);
    return all;
}

static const struct tcp_sent *tcp_sent_find(const struct tcp_sent *all, size_t count,
                                            unsigned inode)
{
    return count ? bsearch(&(struct tcp_sent){.inode = inode}, all, count, sizeof *all, by_inode)
                 : NULL;
}

struct activity_sample {
    pid_t pid;
    unsigned long long started;
    unsigned long long worked;
    /* Bytes. None of these counts sees every way of writing. */
    double dirtied;    /* in the page cache; tmpfs has none */
    double written;    /* by write(), to anything */
    double sent;       /* through TCP */
    double positions;  /* of the files that it has open for writing */
    double unfinished; /* the same, without logs */
    double moved;      /* the total so far */
    double credit;     /* for how many seconds it may pause and still count as writing */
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
static void note_file(struct activity_sample *sample, const char *fd, const char *link)
{
    if (*link != '/' || (starts_with(link, "/dev/") && !starts_with(link, "/dev/shm/")))
        return;
    AUTO_FREE char *info = file_read("/proc/%d/fdinfo/%s", sample->pid, fd);
    int flags = (int)field(info, "flags:", 8);
    double position = (flags & O_ACCMODE) == O_RDONLY ? 0 : field(info, "pos:", 10);
    sample->positions += position;
    if (!(flags & O_APPEND) && strtol(fd, NULL, 10) > STDERR_FILENO)
        sample->unfinished += position;
}

static struct activity_sample take_sample(const struct proc *proc, struct sockets *sockets,
                                          bool of_ranks)
{
    AUTO_FREE char *io = file_read("/proc/%d/io", proc->pid);
    struct activity_sample sample = {.pid = proc->pid,
                                     .started = proc->started,
                                     .worked = proc->worked,
                                     .dirtied = field(io, "\nwrite_bytes:", 10),
                                     .written = field(io, "wchar:", 10)};
    AUTO_STRV struct strv fds = file_list("/proc/%d/fd", proc->pid);
    for (size_t i = 0; i < fds.count; i++) {
        AUTO_FREE char *link = file_link("/proc/%d/fd/%s", proc->pid, fds.items[i]);
        if (link && starts_with(link, "socket:"))
            sample.sent += sent_through(link, sockets, of_ranks);
        else if (link)
            note_file(&sample, fds.items[i], link);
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
        /* The first sample may fall between two bursts of writing. */
        struct activity_sample first = *now;
        first.moved = fmin(now->unfinished, fmax(now->dirtied, now->written));
        first.credit = first.moved >= LARGE_WRITE ? first.moved / LEAST_RATE : 0;
        return first;
    }
    const struct activity_sample *before =
        bsearch(now, activity->samples, activity->count, sizeof *now, by_pid);
    if (before && before->started == now->started)
        return *before;
    return (struct activity_sample){.sent = now->sent}; /* it may have inherited its sockets */
}

static double bytes_between(const struct activity_sample *before, const struct activity_sample *now,
                            bool of_ranks)
{
    double written = now->written - before->written;
    /* A position also moves when the file is opened again, or another process writes to it. */
    if (of_ranks)
        written = fmin(written, now->positions - before->positions);
    return fmax(fmax(0, written), fmax(now->dirtied - before->dirtied, now->sent - before->sent));
}

static void sample_job(struct activity *activity, double seconds)
{
    AUTO_PROCS struct procs job = children_list(true);
    struct activity_sample *samples = xcalloc(job.count, sizeof *samples);
    struct sockets sockets = {0};
    double most_credit = 0;
    double ticks = 0;
    for (size_t i = 0; i < job.count; i++) {
        struct activity_sample *now = &samples[i];
        *now = take_sample(&job.items[i], &sockets, activity->of_ranks);
        struct activity_sample before = sample_before(activity, now);
        double bytes = bytes_between(&before, now, activity->of_ranks);
        now->moved = before.moved + bytes;
        now->credit = fmin(LONGEST_PAUSE, fmax(0, before.credit - seconds) + (bytes / LEAST_RATE));
        /* Neither fsync nor a write that waits for its reader changes a counter. */
        if ((now->moved >= LARGE_WRITE && proc_has_thread_in_kernel(now->pid)) ||
            children_filter_has_output(&job.items[i]))
            now->credit = fmax(now->credit, 2 * LEAST_CREDIT);
        activity->writer = now->credit > most_credit ? now->pid : activity->writer;
        most_credit = fmax(most_credit, now->credit);
        ticks += fmax(0, (double)now->worked - (double)before.worked);
    }
    qsort(samples, job.count, sizeof *samples, by_pid);
    free(sockets.items);
    free(activity->samples);
    activity->samples = samples;
    activity->count = job.count;
    activity->writing = most_credit >= LEAST_CREDIT;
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
