/* Is it working? Three rules answer that, all from the snapshot of the job's processes, and all
 * with one meter of rates. Their thresholds are at the top of activity.c.
 *
 * Idleness: whether a rank that makes no progress is doing anything. It is, if its Python threads
 * and its children use 1 % of a core, or any of its processes reads or writes. In a process group,
 * native threads are left out, since those of NCCL and gloo poll.
 *
 * Saves: the files and uploads that delay a stop signal. One counts while it grows by 1 MB a second
 * or more, through pauses of 2 s. Only those count that had begun when a process was first looked
 * at, so a job that saves again and again still ends.
 *
 * Activity: whether what is left of a job still writes, which extends its time. A checkpoint or an
 * upload moves 100 kB a second or more, with pauses; a monitor's line a second does not count. */
#pragma once

#include "base/json.h"
#include "launcher/process/snapshot.h"

struct idle_rank {
    pid_t python;
    pid_t root;       /* all else below this process counts as the Python's children */
    bool is_first;    /* the measurement begins now; it has a cost, so it stops during progress */
    double active_at; /* the rank's last activity of any other kind */
    const json_t *threads; /* the ids of the threads that the main one may wait for, or NULL */
    bool all_threads;      /* it cannot list those, so all count */
    bool has_group;
    bool is_progress; /* its activity keeps --hang-timeout from ending the job */
};

/* A Python that is not among the job's processes is never idle. */
struct idleness idleness_measure(struct job_snapshot *job, struct idle_rank rank);
/* Call it again and again. It takes a new snapshot only if it needs one. */
struct idleness idleness_step(struct idle_rank rank);
/* Makes the next step read everything. Call it before any verdict on a hang. */
void idleness_hurry(void);

/* What tells the ranks' traffic to other nodes from an upload. */
struct peers {
    bool on_other_nodes;
    int store_port;
};

struct save {
    struct proc owner;
    struct job_process *process; /* the owner, in the snapshot of the last step */
    int fd;
    char *link;
    double bytes, size; /* as in struct job_output */
    struct meter meter;
    bool is_closed;
};

struct saving {
    struct save *items;
    size_t count;
    struct save next; /* what follows a save that the last step found done; else its link is NULL */
    bool stat_blocks; /* a file system has not answered, so none is asked again */
};

/* Call often while the job runs. It notes once a second what each process has written. At the end
 * of the job, that tells a checkpoint from a log without a wait. */
void saving_follow(double now);
/* Forgets the saves that are done. */
void saving_step(struct saving *saving, struct job_snapshot *job);
/* Finds the saves of the processes that it has not seen yet. */
void saving_look(struct saving *saving, struct job_snapshot *job, struct peers peers);
/* The file's path, or "an upload". */
const char *save_name(const struct save *save);
void saving_free(struct saving *saving);

struct activity {
    /* Ranks that are still training also send data to each other. So for ranks, only writes to
     * files and uploads count. */
    bool of_ranks;
    struct peers peers;
    double sampled_at, next_sample; /* each is 0 at first */

    bool writing;
    bool computing;
    pid_t writer; /* the one that has written most recently */
};

void activity_sample(struct activity *activity, struct job_snapshot *job);
/* Call on every turn of the loop while the attempt ends. If it ends fast, nothing is sampled. Only
 * the first call's `of_ranks` and `peers` count. */
void activity_step(struct activity *activity, bool of_ranks, struct peers peers, double now);
