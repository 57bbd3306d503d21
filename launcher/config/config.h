/* What the user asked for. It is validated once, and is constant from then on.
 *
 * config.c turns the text of each option into its member, as the option's row in options.def says.
 * rules.c then applies the rules between options, and nodes.c those that place the nodes. */
#pragma once

#include "health/ranks/heartbeat.h"
#include "launcher/config/host_list.h"
#include "launcher/config/options.h"
#include "launcher/console/console.h"
#include "rendezvous/round.h"
#include "rendezvous/slurm.h"

#define AUTO_CONFIG __attribute__((cleanup(config_free)))
#define SECRET_VARIABLE "GPULAUNCH_SECRET"
#define HOST_NODE_VARIABLE "GPULAUNCH_HOST_NODE"
/* The options whose work --hosts does. */
#define NOT_WITH_HOSTS                                                                             \
    "standalone nnodes node-rank rdzv-backend rdzv-endpoint local-addr secret-file scheduler "     \
    "stdin-rank"
#define NOTIFY_VARIABLE "GPULAUNCH_NOTIFY"

enum rank_count { COUNT_DEFAULT = 0, COUNT_GIVEN, COUNT_GPUS, COUNT_CPUS, COUNT_AUTO };
enum program_kind { PROGRAM_SCRIPT = 0, PROGRAM_MODULE, PROGRAM_NATIVE };

/* In the order of the choices of --numa-binding. */
enum numa_mode { NUMA_NONE = 0, NUMA_NODE, NUMA_SOCKET, NUMA_EXCLUSIVE, NUMA_CORE_COMPLEX };

enum slurm_role {
    SLURM_NOT_USED = 0,
    SLURM_LAUNCHER,  /* a task that starts ranks */
    SLURM_IDLE_TASK, /* a further task, whose GPUs another task on its node takes */
    SLURM_UNDECIDED, /* the tasks must first compare their GPUs; see launcher/cmd/srun_tasks.c */
};

#define IDLE_TASKS                                                                                 \
    "srun has started several tasks for the same GPUs or node; the first starts the ranks, which " \
    "get only its CPUs, and the others only wait; give srun --ntasks-per-node=1"

struct host_and_port {
    const char *host; /* NULL for none */
    int port;         /* -1 for none */
};

/* The options for several nodes, as they were given. Only nodes.c reads them. */
struct node_options {
    const char *scheduler, *count, *backend, *id, *settings, *secret_file;
    bool standalone;
    int rank, master_port;
    struct host_and_port master, endpoint, local;
};

struct meeting_config {
    /* On one node. */
    const char *address;  /* for MASTER_ADDR; NULL if none was given */
    bool address_is_hint; /* torchrun ignores it, so it may be another machine's */
    int port;             /* 0 for any */

    const char *run_id;        /* NULL for a new UUID */
    struct rdzv_settings rdzv; /* used only if rdzv.most is above 1 */

    struct slurm_job slurm; /* also where it is not used */
    enum slurm_role role;
    pid_t slurmstepd; /* 0 unless it is known to be our ancestor */
};

/* Bits, numbered as the streams' descriptors are. */
enum { STREAM_OUT = 1, STREAM_ERR = 2 };

struct output_config {
    const char *log_dir;
    /* Each of these has an element for every possible local rank. */
    const unsigned char *redirects, *tee; /* streams */
    const bool *hidden;
    const char *prefix;
    struct strv duplicates[2]; /* for stdout and stderr */
    int stdin_rank;            /* -1 for all */
};

struct sharing_config {
    int auto_count;   /* the N of --gpus auto:N; 0 for a list */
    double wait;      /* -1 for off; may be INFINITY */
    int64_t min_free; /* 0 for idle GPUs only */
    int max_gpus;     /* 0 for no limit */
    bool detach;
    const char *name;
    double time_limit; /* 0 for none */
    /* For ps, logs, stop and clean. */
    bool all;
    bool failed; /* for rerun */
    bool follow;
    int lines; /* -1 for all */
    bool yes;
};

struct check_config {
    bool enabled;
    bool forced; /* also on GPUs that look busy */
    bool strict;
    double timeout;
    double min_busbw; /* 0 for none */
    const char *nccl_lib;
    const char *cudart_lib;
    bool apply_fix;
    /* For the command `check`. */
    int expected_gpus;
    bool deep;
    bool json;
    const char *junit;
};

/* What `gpulaunch rerun` repeats. It is zero for any other launch. */
struct rerun_config {
    char id[sizeof "1a2b3c4d"];
    int local_ranks, nodes; /* what the job had; not above 0 if that is not known, or may differ */
};

struct config {
    enum command command_id;
    const char *invoked_as;
    char *const *env; /* the job's, with the variables of --env */
    const struct options *options;
    struct strv typed_options; /* those of the command line, as one word each */

    const char *gpus; /* as typed; checked later against the GPUs that exist */
    const char *gpus_source;
    enum rank_count count;
    int ranks; /* for COUNT_GIVEN */
    bool virtual_local_rank;
    enum numa_mode numa;
    const char *role;

    bool exec; /* one process, which starts its own ranks or has none */
    enum program_kind program;
    struct strv command; /* the script and its arguments */
    const char *python;
    bool no_python, module, run_path, use_env;
    const char *store;
    const char *local_rank_option; /* to put before the script's arguments, or NULL */

    struct host_list hosts; /* if there are any, this launcher only starts theirs */
    struct strv ssh;
    struct strv given_env; /* the NAME=VALUE of each --env, which `env` has too */
    bool is_host_node;     /* it was started for --hosts; see launcher/cluster/host_node.h */

    struct node_options nodes;
    struct meeting_config meeting;
    struct output_config output;
    struct sharing_config sharing;
    struct rerun_config rerun;

    double nccl_timeout; /* 0 for PyTorch's */
    const char *nccl_ifname;
    const char *nccl_debug;
    struct check_config check;

    bool hook;
    struct heartbeat_limits limits;

    int max_restarts;
    const char *restart_on;
    struct strv restart_args; /* added from the second attempt on */
    bool restart_on_fault;
    const char *signal_list; /* as typed */
    sigset_t stop_signals;
    double shutdown_timeout;
    double longest_shutdown; /* while the ranks write files */
    double linger;
    double longest_linger; /* while data is being written */

    bool dry_run;
    const char *report;
    const char *notify;
    bool quiet, verbose;
    enum verbosity verbosity;

    /* For options that are only validated, or that main handles. */
    const char *unused_text;
    double unused_seconds;

    struct strv own_env; /* `env`, if that is not the launcher's own */
    struct strv memory;  /* owns what the members point to */
    struct error *error; /* gets the first problem, while config_read runs */
};

/* Validates the options, which must outlive `config`. */
int config_read(struct config *config, const struct options *options, const char *invoked_as,
                char *const *env, struct error *err);
/* Settles SLURM_UNDECIDED. `rank` is this task's among the launchers, or -1. */
void config_place_task(struct config *config, int launchers, int rank);
void config_free(struct config *config);

/* The rest serves config_read. */
void config_read_values(struct config *config);
void config_read_nodes(struct config *config);
/* Whether it was on the command line, and not in a variable. */
bool config_is_typed(const struct config *config, enum option_id id);
/* Notes the error "--option 'value': " and the reason. Only the first error is kept, so that
 * callers can go on, and config_read checks only once. */
void config_reject(struct config *config, enum option_id id, const char *format, ...)
    PRINTF_LIKE(3, 4);
bool config_is_valid(const struct config *config);
/* Makes config_free free this memory, and returns it. */
void *config_keep(struct config *config, void *memory);
