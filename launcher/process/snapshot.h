/* The job's processes at one moment. Every rule about them reads this, and does not walk /proc.
 *
 * Making a snapshot reads only each process's stat. Its counters, threads and descriptors, and the
 * kernel's table of TCP connections, are read when a rule first asks, and then kept. So a test
 * makes up a snapshot by filling in those members. No file of the job is opened, since its disk may
 * be the slow one.
 *
 * Each process also has notes, which pass from one snapshot to the next for as long as it lives.
 *
 * A snapshot does not prove that a pid is still that process's. To signal one, use proc_signal. */
#pragma once

#include "base/proc.h"
#include "base/tcp.h"

#define WRITTEN_HISTORY 3 /* samples, a second apart */

/* Where a process may be saving something: a file that is open for writing, or a connection. */
struct job_output {
    int fd;
    const char *link;
    double bytes;                  /* the file's position, or what the other end has received */
    struct tcp_socket *connection; /* NULL for a file */
    bool appends;
    bool is_write_only;
    /* A file's own file system knows these, so launcher/watch/activity.c asks only if it must. */
    bool has_size;
    double size; /* of its blocks, which also grow by pwrite and mmap; 0 if it is not known */
    double idle; /* seconds since it was made or written to */
};

/* Compares a counter with a rate. See launcher/watch/activity.c. */
struct meter {
    double total;
    double credit; /* the seconds for which the counter may stand still, and still keep the rate */
    double at;
};

/* Each part has one writer, and starts zeroed. */
struct process_notes {
    /* launcher/watch/activity.c, for a rank's Python. */
    struct idleness_notes {
        struct meter own_cpu, cpu, native_cpu, io, traffic;
        double computed_at, worked_at, next_look, next_full_look;
        double threads_cpu;
        bool thread_in_kernel;
        struct idleness last;
    } idleness;

    /* launcher/watch/activity.c, while the job ends. */
    struct writing_notes {
        struct proc_io io;
        double cpu, sent, positions;
        struct meter meter;
    } writing;
    struct proc_io history[WRITTEN_HISTORY]; /* the oldest first */
    bool was_searched_for_saves;

    /* launcher/watch/gpu_holders.c */
    struct holder_notes {
        bool holds;      /* it holds a GPU, or has held one */
        bool is_trainer; /* it, or a process below it, has held a GPU */
        bool trained_during_command;
        bool outlived_command;
        bool handles_sigterm; /* or once did: Python removes its handlers just before it exits */
        long long oom_kills;  /* the machine's count when it was last seen alive */
        struct label name;    /* that it had when `command` was read */
        char command[128];
    } holder;

    /* launcher/job/stop_signals.c */
    double spared_until;  /* for an orphan that may be about to save */
    bool awaits_signal;   /* its group has had its turn, and it has not */
    bool got_last_signal; /* it ignored the job's signal, and then got another */
};

struct job_process {
    struct proc proc;
    struct job_process *parent; /* NULL for a child of ours */
    bool of_attempt;            /* it is alive, and is a rank or an orphan, or is below one */
    struct process_notes notes;

    /* Use the functions below. */
    struct proc_io io;
    struct procs threads;
    struct open_file *files;
    struct job_output *outputs;
};

struct job_snapshot {
    struct job_process *items; /* parents first, with zombies and our own helpers */
    size_t count;
    double at;                      /* by loop_now */
    struct tcp_socket *connections; /* of all the machine, by inode; NULL until they are read */
    size_t connection_count;
};

/* Replaces the snapshot, which starts zeroed, with one of these processes. */
void snapshot_update(struct job_snapshot *job, const struct procs *listed, double now);
struct job_process *snapshot_find(const struct job_snapshot *job, pid_t pid);
/* Whether it is alive, and is the process `root` or below it. */
bool descends_from(const struct job_process *process, pid_t root);

struct proc_io process_io(struct job_process *process);
const struct procs *process_threads(struct job_process *process);
/* The bytes that have gone through its connections in both directions, which /proc/PID/io omits. */
double process_traffic(struct job_snapshot *job, struct job_process *process);
/* The list ends in an item with no link. */
struct job_output *process_outputs(struct job_snapshot *job, struct job_process *process);
