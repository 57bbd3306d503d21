#include "base/parse.h"
#include "base/signals.h"
#include "launcher/config/scheduler.h"

static void read_ranks(struct config *config, struct reader *reader)
{
    static const char *const words[] = {
        [COUNT_GPUS] = "gpu", [COUNT_CPUS] = "cpu", [COUNT_AUTO] = "auto"};
    if (value_given(reader, OPT_GPUS)) {
        config->gpus = value_keep(reader, xstrdup(reader->options->values[OPT_GPUS]));
        config->gpus_source = value_keep(reader, xstrdup(reader->options->sources[OPT_GPUS]));
    }
    if (!value_given(reader, OPT_NPROC_PER_NODE))
        return;
    const char *word = "";
    value_word(reader, OPT_NPROC_PER_NODE, &word);
    config->count = COUNT_GIVEN;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (words[i] && strcasecmp(word, words[i]) == 0)
            config->count = (enum rank_count)i;
    if (config->count == COUNT_GIVEN && !parse_int(word, 1, MAX_LOCAL_RANKS, &config->ranks))
        value_reject(reader, OPT_NPROC_PER_NODE,
                     "give a number of ranks from 1 to %d, or gpu, cpu or auto", MAX_LOCAL_RANKS);
}

/* As under torchrun, one "--" is dropped, just before or just after the script. */
static struct strv without_separator(char *const *operands)
{
    struct strv command = strv_copy(NULL);
    bool dropped = false;
    for (size_t i = 0; operands[i]; i++) {
        if (i < 2 && !dropped && strcmp(operands[i], "--") == 0)
            dropped = true;
        else
            strv_add(&command, operands[i]);
    }
    return command;
}

static void read_program(struct config *config, struct reader *reader)
{
    char *const *operands = reader->options->operands.items;
    config->exec = reader->options->command == COMMAND_EXEC;
    config->no_python = value_given(reader, OPT_NO_PYTHON);
    config->command = config->exec ? strv_copy(operands) : without_separator(operands);
    if (value_given(reader, OPT_MODULE))
        config->program = PROGRAM_MODULE;
    if (config->no_python || config->exec) {
        if (config->program == PROGRAM_MODULE)
            value_reject(reader, OPT_NO_PYTHON,
                         "a module (-m) needs Python; leave out one of the two");
        config->program = PROGRAM_NATIVE;
    }
    if (value_given(reader, OPT_RUN_PATH))
        config->program = PROGRAM_SCRIPT;
    value_path(reader, OPT_PYTHON, &config->python);
}

static void read_store(struct config *config, struct reader *reader)
{
    static const char *const names[] = {"auto", "torch", NULL};
    int choice = 0;
    value_choice(reader, OPT_STORE, names, &choice);
    config->torch_store = choice == 1;
}

static void read_local_rank_option(struct config *config, struct reader *reader)
{
    static const char *const spellings[] = {"dash", "underscore", NULL};
    const char *word = "1";
    bool on = true;
    int spelling = 0;
    value_word(reader, OPT_PASS_LOCAL_RANK, &word);
    if (!parse_bool(word, &on))
        value_choice(reader, OPT_PASS_LOCAL_RANK, spellings, &spelling);
    if (on && value_given(reader, OPT_PASS_LOCAL_RANK) && !value_given(reader, OPT_USE_ENV))
        config->local_rank_option = spelling ? "--local_rank" : "--local-rank";
}

static void read_placement(struct config *config, struct reader *reader)
{
    static const char *const names[] = {"node", "socket", "exclusive", "core-complex", NULL};
    static const enum numa_mode modes[] = {NUMA_NODE, NUMA_SOCKET, NUMA_EXCLUSIVE,
                                           NUMA_CORE_COMPLEX};
    int choice = -1;
    value_choice(reader, OPT_NUMA_BINDING, names, &choice);
    config->numa = choice < 0 ? NUMA_NONE : modes[choice];
    config->virtual_local_rank = value_given(reader, OPT_VIRTUAL_LOCAL_RANK);
    value_text(reader, OPT_ROLE, &config->role);
}

static void read_signals(struct config *config, struct reader *reader)
{
    static const int not_allowed[] = {SIGKILL, SIGSTOP, SIGCHLD, SIGCONT, SIGTSTP, SIGPIPE, SIGURG};
    value_word(reader, OPT_SIGNALS_TO_HANDLE, &config->signal_list);
    AUTO_STRV struct strv names = strv_split(config->signal_list, ", ");
    sigemptyset(&config->stop_signals);
    for (size_t i = 0; i < names.count; i++) {
        int number = signal_number(names.items[i]);
        for (size_t j = 0; j < COUNT_OF(not_allowed); j++)
            number = number == not_allowed[j] ? 0 : number;
        if (!number || sigaddset(&config->stop_signals, number) < 0)
            say_warning("--signals-to-handle: '%s' cannot be used as a stop signal, ignored",
                        names.items[i]);
    }
    /* Users leave out SIGHUP so that a job survives a logout. These three always stop it. */
    sigaddset(&config->stop_signals, SIGTERM);
    sigaddset(&config->stop_signals, SIGINT);
    sigaddset(&config->stop_signals, SIGQUIT);
}

static void read_plug_in(struct reader *reader, enum option_id id, const char *usual,
                         const char *instead)
{
    const char *name = usual;
    value_word(reader, id, &name);
    if (strcmp(name, usual) != 0)
        value_reject(reader, id,
                     "gpulaunch loads no Python plug-ins; leave the option out, and use %s",
                     instead);
}

static void read_ignored_options(struct reader *reader)
{
    static const char *const methods[] = {"spawn", "fork", "forkserver", NULL};
    value_duration(reader, OPT_MONITOR_INTERVAL, &(double){0});
    value_duration(reader, OPT_EXIT_BARRIER_TIMEOUT, &(double){0});
    value_choice(reader, OPT_START_METHOD, methods, &(int){0});
    read_plug_in(reader, OPT_LOGS_SPECS, "default", "--log-dir, --tee and --redirects");
    read_plug_in(reader, OPT_EVENT_LOG_HANDLER, "null", "--report for the result as JSON");
}

static void read_nccl(struct config *config, struct reader *reader)
{
    /* NCCL takes any other word as "be silent". */
    static const char *const levels[] = {"VERSION", "WARN", "INFO", "ABORT", "TRACE", NULL};
    int level = -1;
    value_choice(reader, OPT_NCCL_DEBUG, levels, &level);
    config->nccl_debug = level < 0 ? NULL : levels[level];
    const char *names = NULL;
    value_word(reader, OPT_NCCL_IFNAME, &names);
    if (!names)
        return;
    /* NCCL would read the space of "ib0, eth0" as part of a name. */
    AUTO_STRV struct strv list = strv_split(names, ", \t");
    config->nccl_ifname = value_keep(reader, strv_join(&list, ","));
}

static void read_bandwidth(struct check_config *check, struct reader *reader)
{
    if (!value_given(reader, OPT_MIN_BUSBW))
        return;
    AUTO_FREE char *number = parse_clean(reader->options->values[OPT_MIN_BUSBW]);
    char *unit = strstr(number, "GB/s"); /* not Gb/s, which is an eighth of it */
    if (unit && !unit[strlen("GB/s")])
        *unit = '\0';
    if (!parse_number(number, &check->min_busbw))
        value_reject(reader, OPT_MIN_BUSBW, "give gigabytes per second, such as 200 or 12.5");
}

static void read_check(struct check_config *check, struct reader *reader)
{
    check->enabled = !value_given(reader, OPT_NO_CHECK);
    check->forced = value_given(reader, OPT_FORCE_CHECK);
    check->strict = value_given(reader, OPT_STRICT);
    value_duration(reader, OPT_CHECK_TIMEOUT, &check->timeout);
    if (check->timeout == 0)
        value_reject(reader, OPT_CHECK_TIMEOUT,
                     "give a timeout above 0; --no-check skips the check");
    read_bandwidth(check, reader);
    check->apply_fix = value_given(reader, OPT_APPLY_FIX);
    check->deep = value_given(reader, OPT_DEEP);
    check->json = value_given(reader, OPT_JSON);
    value_int(reader, OPT_EXPECT_GPUS, 1, MAX_LOCAL_RANKS, &check->expected_gpus);
    value_path(reader, OPT_JUNIT, &check->junit);
    value_path(reader, OPT_NCCL_LIB, &check->nccl_lib);
    value_path(reader, OPT_CUDART_LIB, &check->cudart_lib);
}

static void read_hangs(struct config *config, struct reader *reader)
{
    config->hook = !value_given(reader, OPT_NO_HOOK);
    value_duration(reader, OPT_HEARTBEAT_TIMEOUT, &config->limits.silence);
    value_duration(reader, OPT_HANG_WARN, &config->limits.hang_warn);
    value_duration(reader, OPT_HANG_TIMEOUT, &config->limits.hang);
    const char *stuck = env_get(config->env, "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT");
    if (stuck)
        parse_duration(stuck, &config->limits.stuck); /* as under torchrun, a bad value is off */
    value_duration(reader, OPT_NCCL_TIMEOUT, &config->nccl_timeout);
    if (value_given(reader, OPT_NCCL_TIMEOUT) && config->nccl_timeout < 0.001)
        value_reject(reader, OPT_NCCL_TIMEOUT,
                     "every collective would time out; for a very long timeout, give 30d");
}

static void read_shutdown(struct config *config, struct reader *reader)
{
    const char *inherited = env_get(config->env, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
    if (inherited && command_specs[config->command_id].uses_gpus && *inherited &&
        !value_given(reader, OPT_SHUTDOWN_TIMEOUT) && !reader->failed &&
        !parse_duration(inherited, &config->shutdown_timeout)) {
        error_set(reader->err, EXIT_USAGE,
                  "TORCH_ELASTIC_SHUTDOWN_TIMEOUT='%s': give a number of seconds", inherited);
        reader->failed = true;
    }
    value_duration(reader, OPT_SHUTDOWN_TIMEOUT, &config->shutdown_timeout);
    value_duration(reader, OPT_LINGER, &config->linger);
    bool given = value_given(reader, OPT_SHUTDOWN_TIMEOUT) || (inherited && *inherited);
    config->longest_shutdown = given ? config->shutdown_timeout : 600;
    config->longest_linger = value_given(reader, OPT_LINGER) ? config->linger : 1800;
}

static void read_restarts(struct config *config, struct reader *reader)
{
    static const char *const kinds[] = {"any", "fault", NULL};
    int kind = 0;
    value_int(reader, OPT_MAX_RESTARTS, 0, INT_MAX - 1, &config->max_restarts);
    value_choice(reader, OPT_RESTART_ON, kinds, &kind);
    config->restart_on_fault = kind == 1;
    if (value_given(reader, OPT_RESTART_ON) && *reader->options->sources[OPT_RESTART_ON] == '-' &&
        !value_given(reader, OPT_MAX_RESTARTS) && !reader->failed)
        say_warning("--restart-on does nothing without --max-restarts N, so the job will not be "
                    "restarted");
    if (config->restart_on_fault && !config->hook && config->program != PROGRAM_NATIVE) {
        say_warning("with --no-hook, Python's errors cannot be told apart, so --restart-on fault "
                    "restarts after each");
        config->restart_on_fault = false;
    }
}

static void read_reporting(struct config *config, struct reader *reader)
{
    config->dry_run = value_given(reader, OPT_DRY_RUN);
    value_path(reader, OPT_REPORT, &config->report);
    value_text(reader, OPT_NOTIFY, &config->notify);
    if (config->notify && !*config->notify) /* which turns off the variable, or a recorded one */
        config->notify = NULL;
    if (value_given(reader, OPT_QUIET))
        config->verbosity = VERBOSITY_QUIET;
    if (value_given(reader, OPT_VERBOSE))
        config->verbosity = VERBOSITY_VERBOSE;
}

/* What all nodes must agree on, or get from the endpoint. */
static void describe_job(struct config *config)
{
    struct rdzv_settings *rdzv = &config->meeting.rdzv;
    struct sharing_config *sharing = &config->sharing;
    sharing->waits_together =
        sharing->wait >= 0 && rdzv->most > 1 && rdzv->is_static && !config->dry_run;
    /* A c10d node joins only when it has its GPUs, which may be hours after another has. */
    if (sharing->wait > 0 && !rdzv->is_static && rdzv->has_usual_timeouts)
        rdzv->wait_for_gpus = sharing->wait;
    rdzv->once = config->command_id == COMMAND_CHECK;
    rdzv->purpose = sharing->waits_together ? "launch with --wait" : "launch";
    rdzv->purpose = rdzv->once ? "check" : rdzv->purpose;
    rdzv->max_restarts = config->max_restarts;
    rdzv->notifies = config->notify != NULL;
}

static void note_exec_options(struct strv *words, const struct options *options)
{
    for (int id = 0; id < OPTION_COUNT; id++) {
        const char *value = options->values[id];
        if (!value || *options->sources[id] != '-' ||
            !option_applies(&option_specs[id], COMMAND_EXEC))
            continue;
        bool attached = *value && option_specs[id].flags & OPTIONAL_VALUE;
        strv_addf(words, "%s%s%s", options->sources[id], attached ? "=" : "",
                  attached ? value : "");
        if (*value && !attached)
            strv_add(words, value);
    }
}

static void note_typed_options(struct strv *words, const struct options *options)
{
    for (int id = 0; id < OPTION_COUNT; id++)
        if (options->values[id] && *options->sources[id] == '-')
            option_add_word(words, (enum option_id)id, options->values[id]);
}

int config_read(struct config *config, const struct options *options, const char *invoked_as,
                char *const *env, struct error *err)
{
    *config = (struct config){
        .command_id = options->command,
        .invoked_as = invoked_as,
        .env = env,
        .role = "default",
        .signal_list = "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        .check.timeout = command_specs[options->command].uses_gpus ? 120 : 30,
        .limits = {.silence = -1, .hang_warn = 300},
        .shutdown_timeout = 30,
        .linger = 30,
        .verbosity = VERBOSITY_NORMAL,
    };
    struct reader reader = {
        .options = options, .env = env, .strings = &config->strings, .err = err};
    read_ranks(config, &reader);
    read_program(config, &reader);
    read_local_rank_option(config, &reader);
    read_store(config, &reader);
    read_placement(config, &reader);
    if (command_specs[options->command].has_nodes)
        config_read_meeting(config, &reader);
    else if (config->exec) /* it needs to know slurmstepd */
        scheduler_place(config, &reader);
    config_read_sharing(config, &reader);
    config_read_output(&config->output, &reader);
    read_signals(config, &reader);
    read_ignored_options(&reader);
    read_nccl(config, &reader);
    read_check(&config->check, &reader);
    read_hangs(config, &reader);
    read_shutdown(config, &reader);
    read_restarts(config, &reader);
    read_reporting(config, &reader);
    describe_job(config);
    note_exec_options(&config->exec_options, options);
    note_typed_options(&config->typed_options, options);
    return reader.failed ? -1 : 0;
}

void config_place_task(struct config *config, int launchers, int rank)
{
    struct rdzv_settings *rdzv = &config->meeting.rdzv;
    config->meeting.role = rank < 0 ? SLURM_IDLE_TASK : SLURM_LAUNCHER;
    rdzv->least = rdzv->most = launchers;
    rdzv->node_rank = rank;
    if (launchers == 1 && rdzv->is_static && rdzv->port_choices == 1) { /* the user gave a port */
        config->meeting.address = rdzv->host;
        config->meeting.port = rdzv->port;
    }
    describe_job(config);
}

void config_free(struct config *config)
{
    strv_free(&config->output.duplicates[0]);
    strv_free(&config->output.duplicates[1]);
    strv_free(&config->exec_options);
    strv_free(&config->typed_options);
    strv_free(&config->command);
    strv_free(&config->strings);
}
