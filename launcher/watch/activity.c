#include "launcher/watch/activity.h"

#include "base/blocking.h"
#include "base/file.h"
#include "base/loop.h"
#include "launcher/process/children.h"

#include <sys/syscall.h>

/* Idleness. A rank is active once it is above one of these rates, or IDLE_CPU_SHARE, by more than
 * the margin. CPU time is counted in steps of 10 ms. */
#define POLLING_CPU_SHARE 0.2 /* of all threads together */
#define CPU_MARGIN 0.03       /* seconds */
#define IDLE_RATE 10e3        /* bytes a second: a monitor's readings and log lines */
#define BYTES_MARGIN 32e3
#define SHORTEST_INTERVAL 0.25
#define STILL_BUSY 2.5
/* Threads and sockets cost much to read. On a machine with very many sockets, those of a rank that
 * stays idle are read less often. Its CPU time and its other I/O still show in every snapshot. A
 * rank whose activity counts as progress is always read, since a short upload could be missed. */
#define SOCKETS_A_SECOND 300
#define LONGEST_INTERVAL 16

/* Saves. The rate and the pause have a margin for a writer that is just at the manual's limits. */
#define SAVE_RATE 0.8e6 /* bytes a second */
#define SAVE_PAUSE 2.5
#define LEAST_SAVE 200e3      /* bytes; less is taken for a log */
#define SECONDS_TO_RENAME 0.2 /* after the file is closed */
#define SECONDS_IN_KERNEL 0.5
#define SECONDS_FOR_STAT 0.5
#define CHECKPOINT_NAMES "*.pt *.pth *.ckpt *.safetensors *.distcp *.bin *.pkl *.tar"
#define USUAL_EPHEMERAL_PORTS "32768 60999"

/* Activity. */
#define WRITING_RATE 50e3 /* bytes a second: half of a slow writer's rate, which varies */
#define WRITING_PAUSE 30
#define LEAST_CREDIT 0.75
#define LARGE_WRITE (1 << 20)
#define COMPUTING_CPU_SHARE 0.1
#define FIRST_SAMPLE_AFTER 0.1
#define SAMPLE_EVERY 0.5

/* The credit runs down with time, and each amount adds the seconds that it would take at `rate`. So
 * a counter that keeps the rate on average keeps its credit, however uneven it is. */
static void meter_add(struct meter *meter, double amount, double rate, double now)
{
    meter->credit = fmax(0, meter->credit + (amount / rate) - (now - meter->at));
    meter->total += amount;
    meter->at = now;
}

/* Whether a counter has run ahead of `rate` by more than `margin` since this last returned true. A
 * sum falls when a thread or a child ends, which is activity too. */
static bool meter_exceeds(struct meter *meter, double total, double rate, double margin, double now)
{
    if (meter->at > 0)
        meter_add(meter, fabs(total - meter->total), rate, now);
    bool exceeds = meter->credit * rate > margin;
    *meter = (struct meter){total, exceeds ? 0 : meter->credit, now};
    return exceeds;
}

static bool reads_keyboard(pid_t pid)
{
    /* The number of the system call that it is in, and then the arguments. */
    AUTO_FREE char *call = file_read("/proc/%d/syscall", pid);
    long long number = number_after(call, "");
    long long fd = number_after(call, " ");
    if (number == SYS_pselect6 && fd == 1) /* readline selects among one descriptor: its input */
        fd = STDIN_FILENO;
    else if (number != SYS_read)
        return false;
    AUTO_FREE char *file = file_link("/proc/%d/fd/%lld", pid, fd);
    return is_one_of(file, "/dev/pts/* /dev/tty*");
}

static void read_threads(struct job_process *python, struct idle_rank rank)
{
    struct idleness_notes *notes = &python->notes.idleness;
    const struct procs *threads = process_threads(python);
    notes->thread_in_kernel = procs_any_in_kernel(threads);
    notes->threads_cpu = 0;
    FOR_EACH (thread, *threads) {
        /* On a GPU, autograd has a thread of its own. */
        bool is_own = rank.all_threads || thread->pid == rank.python ||
                      starts_with(thread->name, "pt_autograd");
        for (size_t i = 0; i < json_array_size(rank.threads); i++)
            is_own |= json_integer_value(json_array_get(rank.threads, i)) == thread->pid;
        if (is_own)
            notes->threads_cpu += thread->cpu;
    }
}

struct idleness idleness_measure(struct job_snapshot *job, struct idle_rank rank)
{
    double now = job->at;
    struct job_process *python = snapshot_find(job, rank.python);
    if (!python)
        return (struct idleness){.active_at = now};
    struct idleness_notes *notes = &python->notes.idleness;
    struct idleness *found = &notes->last;
    if (rank.is_first || notes->cpu.at == 0)
        *notes = (struct idleness_notes){.computed_at = now, .last.active_at = now};
    found->active_at = fmax(found->active_at, rank.active_at);
    if (now < notes->next_look)
        return *found;
    notes->next_look = now + SHORTEST_INTERVAL;

    bool is_due = now >= notes->next_full_look;
    if (is_due || python->proc.cpu > notes->native_cpu.total)
        read_threads(python, rank);
    /* Its own threads are also measured apart from all else, since torch's threads do I/O when they
     * dump the flight recorder. */
    double cpu = notes->threads_cpu;
    if (meter_exceeds(&notes->own_cpu, cpu, IDLE_CPU_SHARE, CPU_MARGIN, now)) {
        notes->computed_at = now;
        found->computes = true;
    }
    found->computes &= now < notes->computed_at + STILL_BUSY;
    found->sleeps = !found->computes && now > notes->computed_at + 1;
    found->reads_keyboard = found->sleeps && reads_keyboard(rank.python);

    double bytes = process_io(python).all;
    bool in_kernel = notes->thread_in_kernel || python->proc.state == 'D';
    FOR_EACH (process, *job) {
        if (process == python || !descends_from(process, rank.root))
            continue;
        cpu += process->proc.cpu;
        bytes += process_io(process).all;
        in_kernel |= process->proc.state == 'D';
    }
    bool is_active = meter_exceeds(&notes->cpu, cpu, IDLE_CPU_SHARE, CPU_MARGIN, now);
    is_active |= meter_exceeds(&notes->io, bytes, IDLE_RATE, BYTES_MARGIN, now);
    /* Outside a process group, busy native threads are the script's own, such as a tokenizer's. */
    if (meter_exceeds(&notes->native_cpu, python->proc.cpu, POLLING_CPU_SHARE, CPU_MARGIN, now))
        is_active |= !rank.has_group;
    /* Only the sockets of a rank that otherwise looks idle are read. */
    if (is_active) {
        notes->traffic.at = 0;
    } else if (is_due) {
        double traffic = 0;
        FOR_EACH (process, *job)
            if (descends_from(process, rank.root))
                traffic += process_traffic(job, process);
        is_active = meter_exceeds(&notes->traffic, traffic, IDLE_RATE, BYTES_MARGIN, now);
    }

    if (is_active)
        found->active_at = now;
    /* fsync changes no counter. So this is no deadlock; but --hang-warn counts, for a dead disk. */
    if (in_kernel)
        notes->worked_at = now;
    found->idle = fmax(0, now - fmax(notes->worked_at, found->active_at));
    found->busy = is_active || (found->busy && found->idle < STILL_BUSY);
    /* The intervals are powers of two, and begin at their own multiples. So ranks that became idle
     * at different times are still read from one snapshot. */
    double longest = fmin((double)job->connection_count / SOCKETS_A_SECOND, found->idle);
    double interval = fmin(exp2(floor(log2(longest))), LONGEST_INTERVAL);
    if (rank.is_progress || found->idle == 0 || (is_due && interval < 2))
        notes->next_full_look = 0;
    else if (is_due)
        notes->next_full_look = interval * (floor(now / interval) + 1);
    return *found;
}

void idleness_hurry(void)
{
    struct job_snapshot *job = children_last_snapshot();
    FOR_EACH (process, *job)
        process->notes.idleness.next_look = process->notes.idleness.next_full_look = 0;
}

struct idleness idleness_step(struct idle_rank rank)
{
    struct job_snapshot *job = children_last_snapshot();
    const struct job_process *python = snapshot_find(job, rank.python);
    const struct idleness_notes *notes = python ? &python->notes.idleness : NULL;
    if (rank.is_first || !notes || loop_now() >= fmax(notes->next_look, notes->next_full_look))
        job = children_snapshot();
    return idleness_measure(job, rank);
}

/* Whether the connection leads outside the job. */
static bool is_upload(struct job_snapshot *job, const struct tcp_socket *own, struct peers peers)
{
    if (peers.on_other_nodes) {
        /* NCCL and gloo let the kernel choose their ports, and a server has a fixed one. */
        AUTO_FREE char *range = file_read("/proc/sys/net/ipv4/ip_local_port_range");
        if (own->remote_port == peers.store_port ||
            own->remote_port >= number_after(text_or(range, USUAL_EPHEMERAL_PORTS), ""))
            return false;
    }
    FOR_EACH (process, *job) {
        for (struct job_output *output = process_outputs(job, process); output->link; output++) {
            const struct tcp_socket *other = output->connection;
            if (other && other->local_port == own->remote_port &&
                other->remote_port == own->local_port)
                return false;
        }
    }
    return true;
}

/* Whether a thread is in uninterruptible sleep in a call that may be for this file. fsync changes
 * no counter. */
static bool waits_for_disk(struct job_process *process, const struct job_output *output)
{
    if (output->connection || output->appends)
        return false;
    const struct procs *threads = process_threads(process);
    FOR_EACH (thread, *threads) {
        if (thread->state != 'D')
            continue;
        AUTO_FREE char *call =
            file_read("/proc/%d/task/%d/syscall", process->proc.pid, thread->pid);
        /* Without the right to trace, we cannot read the call, and any counts. */
        if (!call || number_after(call, " ") == output->fd)
            return true;
        long long number = number_after(call, "");
        if (number == SYS_msync || number == SYS_sync || number == SYS_copy_file_range)
            return true;
    }
    return false;
}

struct size_question {
    struct blocking call;
    struct label path;
    struct statx answer;
};

static void ask_size(void *call)
{
    struct size_question *question = call;
    statx(AT_FDCWD, question->path.text, AT_STATX_DONT_SYNC, STATX_BLOCKS | STATX_MTIME,
          &question->answer);
}

static void read_size(struct saving *saving, pid_t pid, struct job_output *output)
{
    if (output->has_size || output->connection || saving->stat_blocks)
        return;
    struct size_question *question = xcalloc(1, sizeof *question);
    question->call.work = ask_size;
    question->path = make_label("/proc/%d/fd/%d", pid, output->fd);
    blocking_run(&question->call);
    output->has_size = blocking_wait(&question->call, SECONDS_FOR_STAT);
    saving->stat_blocks = !output->has_size;
    if (output->has_size) {
        output->size = 512 * (double)question->answer.stx_blocks;
        output->idle = difftime(time(NULL), question->answer.stx_mtime.tv_sec);
    }
    blocking_drop(question);
}

/* Logs and scratch files are never done, however fast they grow. */
static bool may_be_saved(const struct job_output *output)
{
    AUTO_FREE char *out = file_link("/proc/self/fd/1");
    AUTO_FREE char *err = file_link("/proc/self/fd/2");
    if (output->connection || same_text(output->link, out) || same_text(output->link, err))
        return false;
    return !is_one_of(output->link, "*.log *(deleted)");
}

void saving_follow(double now)
{
    static double next_sample;
    if (now < next_sample)
        return;
    next_sample = now + 1;
    /* A new snapshot every second would cost too much, with many threads. */
    struct job_snapshot *job = children_last_snapshot();
    FOR_EACH (process, *job) {
        struct proc_io *history = process->notes.history;
        memmove(history, history + 1, (WRITTEN_HISTORY - 1) * sizeof *history);
        history[WRITTEN_HISTORY - 1] = proc_io(process->proc.pid);
    }
}

/* Returns the seconds for which this file may pause from now on; 0 if it is no save. */
static double first_credit(struct saving *saving, struct job_process *process,
                           struct job_output *file)
{
    struct proc_io before = process->notes.history[0];
    struct proc_io io = process_io(process);
    double lately = fmax(io.written - before.written, io.dirtied - before.dirtied);
    if (lately >= LEAST_SAVE || file->is_write_only)
        read_size(saving, process->proc.pid, file);
    double bytes = fmax(file->bytes, file->size);
    bool is_written_anew = file->is_write_only && !file->appends;
    /* Only its name tells a save that has just begun from a log. */
    if (bytes < LEAST_SAVE) {
        bool has_begun = is_written_anew && file->has_size && file->idle <= SAVE_PAUSE;
        return has_begun && is_one_of(file->link, CHECKPOINT_NAMES) ? SAVE_PAUSE : 0;
    }
    if (lately >= LEAST_SAVE)
        return fmin(fmin(bytes, lately) / SAVE_RATE, SAVE_PAUSE);
    /* The position and the counters change only when a call of write() returns. */
    bool is_in_write = is_written_anew && file->size >= file->bytes + LEAST_SAVE;
    return is_in_write || waits_for_disk(process, file) ? SECONDS_IN_KERNEL : 0;
}

void saving_look(struct saving *saving, struct job_snapshot *job, struct peers peers)
{
    FOR_EACH (process, *job) {
        if (!process->of_attempt || process->notes.was_searched_for_saves)
            continue;
        process->notes.was_searched_for_saves = true;
        for (struct job_output *output = process_outputs(job, process); output->link; output++) {
            const struct tcp_socket *connection = output->connection;
            double credit = 0;
            if (may_be_saved(output))
                credit = first_credit(saving, process, output);
            else if (connection && output->bytes >= LEAST_SAVE)
                credit = fmin(output->bytes / SAVE_RATE, SAVE_PAUSE - connection->idle);
            if (credit <= 0 || (connection && !is_upload(job, connection, peers)))
                continue;
            *APPEND(saving->items, saving->count) =
                (struct save){.owner = process->proc,
                              .process = process,
                              .fd = output->fd,
                              .link = xstrdup(output->link),
                              .bytes = output->bytes,
                              .size = output->size,
                              .meter = {.credit = credit, .at = job->at}};
        }
    }
}

/* Returns whether the save goes on. */
static bool follow_save(struct saving *saving, struct job_snapshot *job, struct save *save)
{
    struct meter *meter = &save->meter;
    save->process = snapshot_find(job, save->owner.pid);
    if (!save->process || !proc_is_same(&save->owner, &save->process->proc) ||
        !save->process->of_attempt)
        return false;
    struct job_output *output = process_outputs(job, save->process);
    while (output->link && output->fd != save->fd)
        output++;
    if (save->is_closed) {
        meter_add(meter, 0, SAVE_RATE, job->at);
        /* The lowest free descriptor is the one that was just closed, so the next file gets it. */
        if (meter->credit == 0 && output->link && may_be_saved(output)) {
            saving->next.owner = save->process->proc;
            set_text(&saving->next.link, output->link);
        }
        return meter->credit > 0;
    }
    bool is_open = same_text(output->link, save->link);
    if (is_open)
        read_size(saving, save->owner.pid, output);
    /* A position that went back belongs to the next file of the same name, if it also shrank. */
    if (!is_open || (output->bytes < save->bytes && output->size < save->size)) {
        save->is_closed = true;
        *meter = (struct meter){.credit = SECONDS_TO_RENAME, .at = job->at};
        return true;
    }
    double growth = fmax(output->bytes - save->bytes, output->size - save->size);
    save->bytes = output->bytes;
    save->size = output->size;
    meter_add(meter, fmax(0, growth), SAVE_RATE, job->at);
    meter->credit = fmin(meter->credit, SAVE_PAUSE);
    if (meter->credit == 0 && waits_for_disk(save->process, output))
        meter->credit = SECONDS_IN_KERNEL;
    return meter->credit > 0;
}

void saving_step(struct saving *saving, struct job_snapshot *job)
{
    free_at(&saving->next.link);
    for (size_t i = saving->count; i-- > 0;) {
        if (follow_save(saving, job, &saving->items[i]))
            continue;
        free(saving->items[i].link);
        saving->items[i] = saving->items[--saving->count];
    }
}

const char *save_name(const struct save *save)
{
    return starts_with(save->link, "socket:") ? "an upload" : save->link;
}

void saving_free(struct saving *saving)
{
    FOR_EACH (save, *saving)
        free(save->link);
    free(saving->items);
    free(saving->next.link);
    *saving = (struct saving){0};
}

/* Updates the process's credit as a writer. Returns the CPU time that it has used meanwhile. */
static double sample_process(const struct activity *activity, struct job_snapshot *job,
                             struct job_process *process)
{
    struct writing_notes before = process->notes.writing;
    struct writing_notes now = {
        .io = process_io(process), .cpu = process->proc.cpu, .meter = before.meter};
    double unfinished = 0; /* the positions of its files, without logs */
    for (struct job_output *output = process_outputs(job, process); output->link; output++) {
        if (!output->connection) {
            now.positions += output->bytes;
            if (!output->appends && output->fd > STDERR_FILENO)
                unfinished += output->bytes;
        } else if (!activity->of_ranks || is_upload(job, output->connection, activity->peers)) {
            now.sent += output->bytes;
        }
    }
    struct meter *meter = &now.meter;
    if (activity->sampled_at == 0) {
        /* The first sample may fall between two bursts of writing. */
        double moved = fmin(unfinished, fmax(now.io.dirtied, now.io.written));
        *meter = (struct meter){moved, moved >= LARGE_WRITE ? moved / WRITING_RATE : 0, job->at};
        before = now;
    } else if (meter->at == 0) {
        before.sent = now.sent; /* a new process may have inherited its sockets */
    }
    double written = now.io.written - before.io.written;
    /* A position also moves when the file is opened again, or another process writes to it. */
    if (activity->of_ranks)
        written = fmin(written, now.positions - before.positions);
    double other = fmax(now.io.dirtied - before.io.dirtied, now.sent - before.sent);
    /* The time is counted first, since the bytes may have come at its very end. */
    meter_add(meter, 0, WRITING_RATE, job->at);
    meter_add(meter, fmax(0, fmax(written, other)), WRITING_RATE, job->at);
    meter->credit = fmin(meter->credit, WRITING_PAUSE);
    /* Neither fsync nor a write that waits for its reader changes a counter. */
    bool may_be_in_fsync =
        meter->total >= LARGE_WRITE && procs_any_in_kernel(process_threads(process));
    if (may_be_in_fsync || children_filter_has_output(&process->proc))
        meter->credit = fmax(meter->credit, 2 * LEAST_CREDIT);
    process->notes.writing = now;
    return now.cpu - before.cpu;
}

void activity_sample(struct activity *activity, struct job_snapshot *job)
{
    double most_credit = 0;
    double cpu = 0;
    FOR_EACH (process, *job) {
        if (!process->of_attempt)
            continue;
        cpu += sample_process(activity, job, process);
        if (process->notes.writing.meter.credit > most_credit) {
            most_credit = process->notes.writing.meter.credit;
            activity->writer = process->proc.pid;
        }
    }
    activity->writing = most_credit >= LEAST_CREDIT;
    activity->computing = cpu > COMPUTING_CPU_SHARE * (job->at - activity->sampled_at);
    activity->sampled_at = job->at;
    activity->next_sample = job->at + SAMPLE_EVERY;
}

void activity_step(struct activity *activity, bool of_ranks, struct peers peers, double now)
{
    if (activity->next_sample == 0)
        *activity = (struct activity){
            .of_ranks = of_ranks, .peers = peers, .next_sample = now + FIRST_SAMPLE_AFTER};
    if (now >= activity->next_sample)
        activity_sample(activity, children_snapshot());
}
