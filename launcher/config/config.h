/* What the user asked for: validated once, then constant. Reading it touches nothing outside. */
#pragma once

#include "base/strv.h"
#include "health/ranks/heartbeat.h"
#include "launcher/cmd/config_files.h"
#include "launcher/config/meeting.h"
#include "launcher/config/output.h"
#include "launcher/config/sharing.h"
#include "launcher/console/messages.h"
#include "launcher/gpus/numa.h"

#include <signal.h>

#define AUTO_CONFIG __attribute__((cleanup(config_free)))

enum rank_count { COUNT_DEFAULT, COUNT_GIVEN, COUNT_GPUS, COUNT_CPUS, COUNT_AUTO };
enum program_kind { PROGRAM_SCRIPT, PROGRAM_MODULE, PROGRAM_NATIVE };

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

struct config {
    const char *invoked_as;
    char *const *env;

    const char *gpus; /* as typed; judged later, against the GPUs that exist */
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
    bool no_python;
    const char *local_rank_option; /* to put before the script's arguments, or NULL */

    struct meeting_config meeting;
    struct output_config output;
    struct sharing_config sharing;

    double nccl_timeout; /* 0 for PyTorch's */
    const char *nccl_ifname;
    const char *nccl_debug;
    struct check_config check;

    bool hook;
    struct heartbeat_limits limits;

    int max_restarts;
    const char *signal_list; /* as typed */
    sigset_t stop_signals;
    double shutdown_timeout;
    double longest_shutdown; /* while the ranks write files */
    double linger;
    double longest_linger; /* while data is being written */

    bool dry_run;
    const char *report;
    enum verbosity verbosity;

    struct config_files files;
    struct strv strings;
};

int config_read(struct config *config, const struct options *options, const char *invoked_as,
                char *const *env, struct error *err);
void config_free(struct config *config);
