/* All that is known of one job on this node. launcher/job/launch.c has the order of its steps.
 * The members are grouped by the file that sets them. Only what a process has one of is static
 * instead: the loop, its children, the console and the signals. It is never freed, since the
 * supervisor exits when its job ends. */
#pragma once

#include "launcher/check/local_check.h"
#include "launcher/cluster/cluster.h"
#include "launcher/gpus/reservation.h"
#include "launcher/process/helper.h"
#include "launcher/ranks/hold.h"
#include "launcher/records/result_file.h"
#include "launcher/watch/misuse_warnings.h"
#include "launcher/watch/performance.h"

/* Only status.c changes this. */
struct job_status {
    struct record_writer *writer; /* NULL until the job has a record */
    double record_due, share_at;  /* by loop_now */
    int nodes;                    /* in the last attempt, or -1 */
    struct fd_watch *exec_watch;  /* under --detach, of a rank that has yet to exec */
    int exec_fd;
    bool follows;         /* with --hosts, once a node has sent what it measures */
    json_t *shared_usage; /* the endpoint's last answer in this attempt, or NULL */
};

/* The --notify commands that are running. Only notify.c uses this. */
struct notifier {
    struct helper **running;
    size_t count;
    bool sends_end;
};

struct job {
    /* launch.c, before the supervisor starts. */
    const struct config *config;
    struct label id;
    const char *run_id;
    char *program; /* what the ranks execute */
    char *python;  /* its NCCL is checked; except under exec, it runs the ranks; or NULL */
    int64_t script_checksum;    /* 0 unless the script is a regular file */
    char *python_identity;      /* on several nodes, as from program_identify; or NULL */
    struct result_file *report; /* NULL without --report */
    int (*run)(struct job *job, struct error *err); /* see launch_with */
    int to_shell;                                   /* the pipe on which --detach waits, or -1 */

    /* gpus.c. An attempt may add to `bad_gpus`, and release some of `reserved`. */
    struct inventory inventory;
    struct allocation allocation;
    struct reserved_gpus reserved;
    struct strv bad_gpus; /* the UUIDs of those that have failed under it */
    struct strv env;      /* the variables that all ranks share */
    double check_began;   /* when the GPUs were last read, by loop_now */

    /* launch.c, for the check and for restarts. */
    struct question library_search;
    struct local_check checked;
    struct strv fixes;      /* the changes of --apply-fix, as env_merge takes them */
    struct strv interfaces; /* the variables that the check between nodes chose */
    json_t *bad_nodes;      /* see launcher/check/bad_nodes.h */
    json_t *allreduce_report, *cluster_report; /* parts of --report */
    char *run_folder;                          /* NULL if no log files are wanted */
    struct port port;
    struct membership membership; /* in the present round */
    int64_t last_error_place;     /* that of the attempt before the last */
    double attempt_seconds;
    int quick_failures; /* in a row */

    /* The attempts. launch.c sets `cause` if something else ends the job. */
    int attempts;
    struct hold hold;
    enum { HOLDING_UNTRIED, HOLDING_WORKS, HOLDING_FAILS } holding; /* with this Python */
    double began;     /* when the ranks first ran, by loop_now; -1 until then */
    bool has_settled; /* it has released the GPUs that it only saw */
    struct misuse misuse;
    struct performance performance;
    struct capture *unfinished_output;
    struct cause cause;
    json_t *ranks_report;   /* a part of --report */
    const char *no_restart; /* why a restart would not help, or NULL */
    int64_t error_place;    /* a checksum of where the last attempt failed, or 0 */
    bool error_repeated;
    bool is_out_of_reach; /* with --hosts: it goes on without this launcher */

    /* status.c and notify.c. Each step of a launch also notes its start in `timeline`. */
    struct timeline timeline;
    struct record record;
    struct job_status status;
    struct control *control;
    struct notifier notifier;
};

/* When --time-limit ends it, by loop_now; infinite without one, or before the ranks have run. */
double job_deadline(const struct job *job);
char *job_describe_time_limit(const struct job *job);
/* On several nodes, the endpoint's value applies. */
int job_max_restarts(void);
/* Makes job->env, for the GPUs of job->allocation. */
void job_make_env(struct job *job);
/* Takes the cause and this node's roles from an object of failure_report. */
void job_take_result(struct job *job, const json_t *result);
/* Takes only what such an object says for --restart-on fault. */
void job_take_error_place(struct job *job, const json_t *result);
