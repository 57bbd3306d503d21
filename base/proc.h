/* Processes as /proc shows them. A pid names a process only together with its start time. */
#pragma once

#include "base/strv.h"
#include "base/text.h"

#define AUTO_PIDS __attribute__((cleanup(pids_free)))
#define AUTO_PROCS __attribute__((cleanup(procs_free)))

struct pids {
    pid_t *items;
    size_t count;
};

void pids_add(struct pids *pids, pid_t pid);
bool pids_has(const struct pids *pids, pid_t pid);
void pids_free(struct pids *pids);

struct proc {
    pid_t pid;
    pid_t parent;
    pid_t group;
    pid_t session;
    char state;
    int threads;
    unsigned long long started;         /* in ticks since the boot */
    unsigned long long worked;          /* ticks on a CPU, with those of its reaped children */
    unsigned long long address_space;   /* in bytes */
    unsigned long long ignored_signals; /* bit n-1 for signal n */
    unsigned long long caught_signals;
    char name[64];
};

struct procs {
    struct proc *items;
    size_t count;
};

/* `roots` and their descendants, without zombies. `all` must list parents first. */
struct procs procs_family(const struct procs *all, const struct pids *roots);
void procs_free(struct procs *procs);

bool proc_parse_stat(const char *line, struct proc *proc);
bool proc_read(pid_t pid, struct proc *proc);
/* "running", "waiting" and so on. */
const char *proc_state_in_words(char state);
/* The value of a "Name:" line of /proc/PID/status, or NULL. */
char *proc_status(pid_t pid, const char *field);

struct pids proc_all(void);
/* This process's unreaped children, each confirmed by the kernel, so safe to signal. */
struct pids proc_own_children(void);
/* Everything below `root` at the moment of looking, parents first. `skip`, unless NULL, leaves out
 * a process with all that is below it. */
struct procs proc_descendants(pid_t root, bool (*skip)(const struct proc *));

/* Whether it has an open file whose path matches a shell pattern. */
bool proc_has_open(pid_t pid, const char *pattern);

/* Whether the same process, by start time, still has a thread, and so its files and memory. */
bool proc_is_alive(const struct proc *proc);
/* Seconds since it started. */
double proc_age(const struct proc *proc);
/* `file` is "cmdline", "environ" or "maps", as a string literal. False if it is empty, as in the
 * middle of an exec, or if the process is stuck. */
bool proc_read_memory(const struct proc *proc, const char *file, struct text *content);
/* Whether it is in uninterruptible sleep, or an earlier read of its memory is still blocked. */
bool proc_is_stuck(const struct proc *proc);
/* Whether any of its threads is in uninterruptible sleep. */
bool proc_has_thread_in_kernel(pid_t pid);
struct strv proc_split(const struct text *content);
/* Each is empty if it cannot be read. */
struct strv proc_words(const struct proc *proc);
struct strv proc_environment(const struct proc *proc);
struct strv proc_mapped_devices(const struct proc *proc);
/* The start of its command line, for people. */
char *proc_command(const struct proc *proc);
/* Adds "pid 12 (python upload.py)". */
void proc_describe(struct text *text, pid_t pid, bool with_user);

/* Signals this process, and never a later one that reuses its pid. */
int proc_signal(const struct proc *proc, int signal);
