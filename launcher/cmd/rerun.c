/* `gpulaunch rerun`: makes the command line of a recorded job again. With --failed, a child does
 * that for each job. They run one after another, since they may need the same GPUs. */
#include "base/file.h"
#include "base/secret.h"
#include "base/spawn.h"
#include "launcher/cmd/commands.h"
#include "launcher/records/sweep.h"

#include <sys/prctl.h>

static bool was_exec(const struct record *job)
{
    return same_text(job->launched_by, "exec");
}

/* The job runs in its own folder, but a path that is typed now means one from here. */
static void add_typed_option(struct strv *words, enum option_id id, const char *value)
{
    AUTO_FREE char *here = getcwd(NULL, 0);
    unsigned flags = option_specs[id].flags;
    bool is_path = (flags & FILE_NAME) || ((flags & SEARCHED_FILE) && strchr(value, '/'));
    AUTO_FREE char *full = NULL;
    if (is_path && here && !strchr("/~", *value))
        value = full = xformat("%s/%s", here, value);
    option_add_word(words, id, value);
}

static bool names_hosts(const struct options *options)
{
    return options->values[OPT_HOSTS] || options->values[OPT_HOSTFILE];
}

/* Whether an option that is typed now takes the place of this recorded one. */
static bool is_replaced(const char *recorded, const struct options *options)
{
    int id = option_find(recorded);
    if (id == OPT_HOSTS || id == OPT_HOSTFILE)
        return names_hosts(options);
    if (id != OPT_ENV)
        return id >= 0 && options->values[id];
    AUTO_FREE char *name = copy_until(or_empty(after_prefix(recorded, "--env=")), "=");
    return strv_has(&options->env, name) || env_get(options->env.items, name);
}

static struct strv make_words(const struct record *job, const struct options *options)
{
    struct strv words = {0};
    FOR_EACH (option, job->options)
        if (!is_replaced(*option, options) && !(*job->python && starts_with(*option, "--python=")))
            strv_add(&words, *option);
    FOR_EACH (entry, options->env)
        option_add_word(&words, OPT_ENV, *entry);
    if (*job->python && !options->values[OPT_PYTHON])
        option_add_word(&words, OPT_PYTHON, job->python);
    for (enum option_id id = 0; id < OPTION_COUNT; id++)
        if (options->values[id] && id != OPT_FAILED && id != OPT_ENV)
            add_typed_option(&words, id, options->values[id]);
    bool is_module = !was_exec(job) && same_text(job->command.items[0], "-m");
    if (is_module && !strv_has(&words, "--module"))
        strv_add(&words, "--module");
    strv_add(&words, "--");
    strv_add_all(&words, job->command.items + is_module);
    strv_add_all(&words, options->operands.items + 1);
    return words;
}

/* Sets the variables of options as the job had them, but not those whose options are typed now. A
 * present one stays if it differs only in the secret that the record hides. */
static void restore_variables(const struct record *job, const struct options *options)
{
    AUTO_STRV struct strv present = option_variables(environ);
    AUTO_STRV struct strv hidden = secret_hide_in_words(present.items);
    FOR_EACH (entry, hidden) {
        int id = option_of_variable(*entry);
        AUTO_FREE char *name = copy_until(*entry, "=");
        if (options->values[id] || !strv_has(&job->variables, *entry))
            unsetenv(name);
        if (!options->values[id] && !getenv(name))
            say_warning("%s is not used, since the job ran without this value; to change that, "
                        "give --%s",
                        name, option_specs[id].name);
    }
    FOR_EACH (entry, job->variables) {
        int id = option_of_variable(*entry);
        AUTO_FREE char *name = copy_until(*entry, "=");
        if (id >= 0 && !options->values[id])
            setenv(name, *entry + strlen(name) + 1, false);
    }
}

/* What a shell needs to do the same in the job's folder, with its secrets. */
static struct strv whole_command(const struct record *job, const struct strv *words)
{
    AUTO_STRV struct strv variables = option_variables(environ);
    struct strv whole = {0};
    if (variables.count)
        strv_add(&whole, "env");
    strv_add_all(&whole, variables.items);
    strv_add(&whole, "gpulaunch");
    if (was_exec(job))
        strv_add(&whole, "exec");
    strv_add_all(&whole, words->items);
    return whole;
}

/* As with `gpulaunch - <train.py`, `exec python -` and `train.py --config <(make_config)`. */
static bool read_from_stream(const struct record *job)
{
    bool has_script = false;
    for (size_t i = was_exec(job); i < job->command.count; i++) {
        const char *word = job->command.items[i];
        const char *path = text_or(after_prefix(strrchr(word, '='), "="), word);
        bool is_input = is_one_of(path, "/dev/stdin /dev/fd/* /proc/self/fd/*") &&
                        !is_one_of(path_name(path), "1 2");
        if (is_input || (!has_script && same_text(word, "-")))
            return true;
        has_script |= *word != '-';
    }
    return false;
}

/* Fails if the record is not enough to run the job again. */
static int check_record(const struct record *job, const struct strv *whole, struct error *err)
{
    AUTO_FREE char *line = strv_join(whole, " ");
    AUTO_TEXT struct text gpus = {0};
    text_add_list(&gpus, NULL, &job->gpus);
    if (!*job->launched_by)
        return FAIL(err, EXIT_USAGE,
                    "an earlier release made its record, which has no options; add them to the "
                    "command above%s%s",
                    gpus.length ? "; it ran on --gpus " : "", text_get(&gpus));
    if (read_from_stream(job))
        return FAIL(err, EXIT_USAGE,
                    "its script or an input came from a stream, and was not recorded; run the "
                    "command above, with that input");
    if (strstr(line, SECRET_HIDDEN))
        return FAIL(err, EXIT_USAGE,
                    "a secret in its command was not recorded; run the command above, with the "
                    "value in place of " SECRET_HIDDEN);
    return 0;
}

/* Fails if the job may still run: itself, on one of its hosts, or as a rerun like this one. */
static int check_has_ended(const struct record *job, const char *name,
                           const struct options *options, struct error *err)
{
    AUTO_STRV struct strv command = strv_copy(job->command.items);
    strv_add_all(&command, options->operands.items + 1);
    bool may_differ = options->values[OPT_NAME] || options->env.count;
    AUTO_RECORDS struct records live = {.env = environ};
    records_read(&live, 0);
    const struct record *found = job;
    FOR_EACH (other, live.all) {
        bool is_copy = !may_differ && same_text((*other)->repeats, job->id) &&
                       sweep_same_command(&(*other)->command, &command);
        if (is_copy || same_text((*other)->part_of, job->id))
            found = *other;
    }
    if (record_is_live(found))
        return FAIL(err, EXIT_USAGE,
                    "%s is still %s, and a second run could overwrite its files; first run "
                    "gpulaunch stop %s, or gpulaunch wait %s",
                    name, job_state_names[found->state], found->id, found->id);
    if (record_is_out_of_reach(job) && !starts_with(job->id, *options->operands.items))
        return FAIL(err, EXIT_USAGE,
                    "%s may still run on its hosts; once it has ended there, give its id: "
                    "gpulaunch rerun %s",
                    name, job->id);
    return 0;
}

/* Returns the job's command. */
static int prepare(const struct record *job, struct strv *args, struct rerun_config *rerun,
                   const struct options *options, struct error *err)
{
    char *const *typed = options->values;
    AUTO_FREE char *name = record_describe(job);
    if (*job->part_of)
        return FAIL(err, EXIT_USAGE,
                    "%s is only one host's part of a job; where that was started, run gpulaunch "
                    "rerun %s",
                    name, job->part_of);
    if (check_has_ended(job, name, options, err) < 0)
        return -1;
    *args = make_words(job, options);
    restore_variables(job, options);
    AUTO_STRV struct strv whole = whole_command(job, args);
    AUTO_STRV struct strv safe = secret_hide_in_words(whole.items);
    AUTO_FREE char *command = strv_command(&safe);
    AUTO_TEXT struct text folder = {0};
    text_add_quoted(&folder, job->folder);
    if (check_record(job, &whole, err) < 0) {
        /* The command goes to standard output, since a message would be cut and have a prefix. */
        printf("cd %s && %s\n", folder.data, command);
        fflush(stdout);
        return FAIL(err, EXIT_USAGE, "%s was not started again: %s", name, err->text);
    }
    bool has_gpus = typed[OPT_GPUS] || getenv(job->gpus_from) || getenv("GPULAUNCH_GPUS") ||
                    strstr(command, make_label("--env=%s=", job->gpus_from).text);
    if (*job->gpus_from && !has_gpus && !names_hosts(options))
        return FAIL(err, EXIT_USAGE,
                    "%s got its GPUs from the variable %s, which is not set now; set it, or give "
                    "--gpus",
                    name, job->gpus_from);
    if (chdir(job->folder) < 0)
        return FAIL(err, EXIT_USAGE, "cannot enter '%s', where %s ran: %s", job->folder, name,
                    strerror(errno));
    setenv("PWD", job->folder, true);
    snprintf(rerun->id, sizeof rerun->id, "%s", job->id);
    /* The numbers of ranks and nodes also depend on the machine and on Slurm. */
    if (!typed[OPT_GPUS] && !typed[OPT_NPROC_PER_NODE] && !names_hosts(options))
        rerun->local_ranks = job->local_ranks;
    if (!typed[OPT_NNODES] && !typed[OPT_STANDALONE] && !typed[OPT_SCHEDULER] &&
        !names_hosts(options))
        rerun->nodes = job->nodes;
    if (!strv_has(args, "--quiet"))
        say("running job %s again: cd %s && %s", job->id, folder.data, command);
    return was_exec(job) ? COMMAND_EXEC : COMMAND_RUN;
}

/* Returns -1 in a child, and the child's exit code in this process. It passes a stop signal on, and
 * exits when the child has. */
static int fork_and_wait(void)
{
    static const int signals[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    sigset_t wanted, before;
    sigemptyset(&wanted);
    signal(SIGCHLD, SIG_DFL);
    FOR_ARRAY (number, signals, COUNT_OF(signals))
        if (!signal_is_ignored(*number))
            sigaddset(&wanted, *number);
    sigprocmask(SIG_BLOCK, &wanted, &before);
    pid_t child = fork();
    if (child < 0) {
        say_always("cannot start: %s; " SEE_LIMITS, strerror(errno));
        exit(EXIT_SETUP);
    }
    int status = 0, stop_signal = 0;
    for (siginfo_t info; child && waitpid(child, &status, WNOHANG) == 0;) {
        if (sigwaitinfo(&wanted, &info) < 0 || info.si_signo == SIGCHLD)
            continue;
        stop_signal = info.si_signo;
        /* Ctrl-C has reached the child already, and a second one would kill its job. */
        if (stop_signal != SIGINT || info.si_code != SI_KERNEL)
            kill(child, stop_signal);
    }
    if (stop_signal)
        exit(EXIT_SIGNAL_BASE + stop_signal);
    sigprocmask(SIG_SETMASK, &before, NULL);
    if (child)
        return status_exit_code(status);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    return -1;
}

/* Returns one of the failed jobs in each child, or NULL. This process exits with the first exit
 * code that is not 0. */
static const struct record *fork_for_failed(struct records *records, struct error *err)
{
    AUTO_SELECTION struct selection members = sweep_read(records, err);
    if (!members.count)
        return NULL;
    int exit_code = 0, count = 0;
    FOR_EACH (member, members) {
        const struct record *job = *member;
        if ((job->state != JOB_FAILED && job->state != JOB_LOST) || *job->part_of)
            continue;
        /* Hours may have passed, in which the user may have run it again. */
        records_read(records, 0);
        AUTO_SELECTION struct selection now = sweep_members(&records->all, job);
        if (!selection_get(&now, job->id))
            continue;
        int result = fork_and_wait();
        if (result < 0)
            return job;
        if (!exit_code)
            exit_code = result;
        count++;
    }
    say("%d of the sweep's %zu jobs had failed or were lost; gpulaunch logs --all -n 1 %s shows "
        "the results",
        count, members.count, members.items[0]->name);
    exit(exit_code);
}

int rerun_prepare(struct strv *args, struct rerun_config *rerun, const struct options *options,
                  struct error *err)
{
    const struct strv *operands = &options->operands;
    /* A "--" may also come before a name that begins with a dash. */
    size_t jobs = options->before_dashes ? options->before_dashes : operands->count;
    if (jobs != 1)
        return FAIL(err, EXIT_USAGE, "rerun takes one job, or with --failed one name; %s",
                    jobs && options->values[OPT_WAIT]
                        ? "write a time limit after an equals sign, as in --wait=1h"
                        : "gpulaunch ps lists your jobs, and further arguments go after --, as in "
                          "gpulaunch rerun baseline -- --resume");
    AUTO_RECORDS struct records records = {environ, .typed = {operands->items, 1}};
    const struct record *job =
        options->values[OPT_FAILED]
            ? fork_for_failed(&records, err)
            : record_find(&records, "rerun", operands->items[0], CHOOSE_ONLY_LIVE, err);
    return job ? prepare(job, args, rerun, options, err) : -1;
}
