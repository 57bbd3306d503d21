/* This machine's processes at one moment, and which of them dead jobs have left on the GPUs. A
 * leftover holds a GPU by its own device files, not only by NVML's list, and either
 *
 *   - carries a gpulaunch job's mark, and that job's lock is free, and no tmux or screen that the
 *     job started has passed the mark on; or
 *   - carries torchrun's variables, has no living launcher above it, and a local rank of its job is
 *     missing or the whole job is idle.
 *
 * If in doubt, a process is not a leftover. */
#pragma once

#include "base/proc.h"
#include "health/gpus/inventory.h"

#define AUTO_PROCESS_TABLE __attribute__((cleanup(process_table_free)))

enum origin {
    ORIGIN_NONE = 0,
    ORIGIN_GPULAUNCH,
    ORIGIN_TORCHRUN,     /* and torch.distributed.launch since torch 1.9 */
    ORIGIN_OLD_LAUNCHER, /* known only by a command line, which a person could also have typed */
};

/* In the order of what may be done to it. */
enum process_kind {
    PROCESS_NORMAL = 0,
    PROCESS_UNSURE,   /* listed, and never killed */
    PROCESS_ORPHAN,   /* listed, and killed only when named */
    PROCESS_LEFTOVER, /* killed after the user confirms */
};

enum answer { ANSWER_UNKNOWN = 0, ANSWER_NO, ANSWER_YES };

struct process {
    struct proc proc;
    struct process *parent; /* NULL if it is not in the table */
    bool opaque;            /* its variables could not be read */
    bool stuck;             /* in the kernel, so that its memory cannot be read */
    bool wiped;             /* it has overwritten them, as setproctitle does */

    enum origin origin;
    char *job; /* equal for the processes of one job */
    /* The job's processes in this table, as a list by pid. NULL without an origin. */
    struct process *first_peer, *next_peer;
    char *place;  /* GPULAUNCH_JOB_PLACE, or NULL */
    pid_t server; /* the tmux or screen that its variables name, or 0 */
    int local_rank;
    int local_size; /* 0 if not known */

    bool holds;      /* it may keep a GPU's memory from being freed */
    bool unreadable; /* its open files could not be read */
    /* A bit for each GPU, by nvidia-smi's index. */
    uint64_t opened, mapped, listed;

    /* Each of these is read from /proc only if a rule asks, and only once. */
    enum answer is_launcher, may_have_torch, has_lock;
    uid_t user; /* -1 until then */

    /* In a first peer: what holds for the whole job, since its processes may be thousands. */
    struct job_facts {
        bool are_known;
        const struct process *launcher; /* above any peer */
        int missing_rank;               /* the first local rank that no process has, or -1 */
        double work; /* CPU time since the table before; infinite unless all have slept */
    } facts;

    enum process_kind kind;
    char *why;
};

struct process_table {
    struct process *items; /* by pid */
    size_t count;
};

enum process_depth {
    READ_MARKED, /* open files are read only of jobs' processes, and of those that NVML lists */
    READ_ALL,
};

struct process_table process_table_read(const struct inventory *inventory,
                                        enum process_depth depth);
/* After READ_MARKED, also reads the processes that are large enough to have started CUDA. */
void process_table_read_the_rest(struct process_table *table, const struct inventory *inventory);
/* `table` may be NULL. */
struct process *process_table_find(const struct process_table *table, pid_t pid);
void process_table_free(struct process_table *table);

/* -1 if it is gone. */
uid_t process_user(const struct process *process);
/* As a shell command. */
char *process_command(const struct process *process);
/* The process of a pid that NVML lists, or NULL. In a container it may be another's number. */
const struct process *process_find_listed(const struct process_table *table, pid_t pid);
/* The GPUs on which it has memory. CUDA opens every card's file, so an open file counts only for a
 * process that shows nothing better. */
uint64_t process_gpus(const struct process *process);

/* The nearest ancestor that is a launcher, srun or mpirun by its name, and that does not itself
 * belong to the process's job; or NULL. */
const struct process *process_launcher(const struct process *process);

/* Sets each process's `kind`. Idleness needs `before`, a table read `seconds` earlier. If that is
 * NULL, returns whether a second table could change the result. */
bool leftovers_classify(struct process_table *table, const struct inventory *inventory,
                        const struct process_table *before, double seconds);
