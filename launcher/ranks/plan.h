/* What the ranks execute: the interpreter or program, and each rank's arguments and variables, as
 * torchrun makes them. The files are looked up first, so that a missing one is reported before any
 * GPU is touched. */
#pragma once

#include "launcher/gpus/allocation.h"

/* For check and exec, where a missing Python is an error only with --python. `why_none` gets the
 * reason. */
int program_find_python_to_check(const struct config *config, char **python, char **why_none,
                                 struct error *err);
/* Refuses a --nccl-lib or --cudart-lib that is not there. */
int program_check_libraries(const struct check_config *config, struct error *err);
/* The file to execute: the interpreter, or with --no-python the program. */
char *program_find(const struct config *config, struct error *err);
/* Of the script's text, to tell whether two nodes have the same; 0 if it is no regular file. */
int64_t program_checksum(const struct config *config);
/* "python3.12 in /home/ann/venv/bin": the same for all names of one environment's interpreter. */
char *program_identify(const char *python);
/* Whether exec runs a shell or a Python with no script, which then reads commands from the user. */
bool program_is_interactive(const struct config *config);
bool program_is_interactive_shell(const struct config *config);
/* Whether the command is another launcher. */
bool program_starts_ranks(const struct strv *command);
/* Why execve failed with this errno, and what to do. */
char *program_explain(const char *path, int cause, bool exists);

#define AUTO_RANK_SPEC __attribute__((cleanup(rank_spec_free)))

struct plan {
    const struct config *config;
    const struct allocation *allocation;
    const char *program; /* the file to execute */
    const char *job_id;
    const char *run_id;
    struct membership membership;

    int max_restarts;
    bool gpus_checked;      /* an all-reduce between them has just passed */
    const char *run_folder; /* NULL if no log files are wanted */
    const char *log_dir;    /* this attempt's folder in it, which may be missing for now */

    /* Each of these is NULL if there is nowhere to write. */
    const char *error_dir;
    const char *tmpdir;
    const char *hook_folder;
    const char *hook_address;
    const char *timer_file;
    const char *hold_address; /* NULL unless the ranks start while the check runs */
    struct strv overrides;    /* from the check, as env_merge takes them */
};

struct rank_spec {
    struct strv argv;
    struct strv variables; /* to be written over the launcher's environment */
};

/* The variables that all ranks, and the probes before them, have in common. */
struct strv plan_job_variables(const struct config *config, const struct allocation *allocation,
                               const char *job_id);
struct rank_spec plan_rank(const struct plan *plan, int local_rank);
/* Fails if --virtual-local-rank has fewer GPUs than ranks. A dry run says what a restart adds. */
int plan_check(const struct config *config, const struct allocation *allocation, struct error *err);
/* The prefix of a rank's teed lines. */
char *plan_prefix(const struct plan *plan, int local_rank);
/* "" if there is nowhere to write. */
char *plan_error_file(const struct plan *plan, int local_rank);

void rank_spec_free(struct rank_spec *spec);

/* Python's string.Template.safe_substitute: $name and ${name} are replaced from the NAME=VALUE
 * items of `values`, $$ becomes $, and all else stays. */
char *plan_substitute(const char *template, const struct strv *values);
