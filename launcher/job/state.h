/* One job on this node, from the command line to the exit code. */
#pragma once

#include "launcher/gpus/allocation.h"
#include "launcher/job/outcome.h"
#include "launcher/process/question.h"
#include "launcher/watch/misuse_warnings.h"
#include "rendezvous/port.h"

struct job {
    const struct config *config;
    struct label id;
    char *run_id;
    const char *python; /* whose NCCL is checked, and unless under exec the ranks'; or NULL */
    struct inventory inventory;
    struct allocation allocation;
    struct strv env;        /* the ranks', less what differs between them */
    char *run_folder;       /* NULL if no log files are wanted */
    struct port port;       /* held across attempts */
    double began;           /* when the ranks first ran, by loop_now; -1 until then */
    bool no_restart;        /* a restart would not help */
    struct strv workaround; /* the variables of --apply-fix */
    struct strv unset;      /* the names that it removes */
    struct question library_search;
    double check_began;      /* when the GPUs were last read, by loop_now */
    struct cluster *cluster; /* the other nodes; NULL on one node */
    struct misuse misuse;
    struct outcome outcome;
};

/* Runs in the supervisor. */
int job_run(const struct config *config);
/* When --time-limit ends it, by loop_now; infinite without one, or before the ranks have run. */
double job_deadline(const struct job *job);
/* On several nodes, the endpoint's. */
int job_max_restarts(const struct job *job);
/* Gives the ranks' environment the GPUs of job->allocation. */
void job_adopt_gpus(struct job *job);
/* Between attempts: reads the GPUs again. */
int job_renew_gpus(struct job *job, struct error *err);
/* Called on every turn of the loop while the ranks run. A sentence in `watch` ends them. */
void job_step(struct job *job, struct rank_watch *watch);
