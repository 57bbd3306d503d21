/* The rules between options, and the variables of torchrun that stand in for options. They run when
 * every option has its member. */
#include "base/spawn.h"
#include "launcher/config/config.h"

/* Seconds. An option that the user gives replaces each of these. */
enum {
    SHORT_DRIVER_TIMEOUT = 30, /* for ps and clean */
    LONGEST_SHUTDOWN = 600,    /* while the ranks write files */
    LONGEST_LINGER = 1800,     /* while the leftovers of a successful job write files */
};

static struct config *config; /* the one that config_read is filling */

static bool is_given(enum option_id id)
{
    return config->options->values[id];
}

static void settle_program(void)
{
    if (config->module && config->no_python)
        config_reject(config, OPT_NO_PYTHON,
                      "a module (-m) needs Python; leave out one of the two");
    if (config->run_path)
        config->program = PROGRAM_SCRIPT;
    else if (config->no_python || config->exec)
        config->program = PROGRAM_NATIVE;
    else if (config->module)
        config->program = PROGRAM_MODULE;
    if (config->use_env)
        config->local_rank_option = NULL;
}

static void settle_auto_gpus(void)
{
    AUTO_FREE char *list = parse_clean(config->gpus);
    if (strncasecmp(list, "auto", strlen("auto")) != 0)
        return;
    const char *count = list + strlen("auto");
    bool cleans = config->command_id == COMMAND_CLEAN;
    if (cleans && config_is_typed(config, OPT_GPUS))
        config_reject(config, OPT_GPUS, "name the GPUs to clean, or leave the option out for all");
    else if (cleans)
        config->gpus = NULL; /* the variable is a default that is meant for launches */
    else if (!*count)
        config->sharing.auto_count = 1;
    else if (!parse_int(count + strspn(count, ":= "), 1, MAX_LOCAL_RANKS,
                        &config->sharing.auto_count))
        config_reject(config, OPT_GPUS, "write auto for one idle GPU, or auto:N for N of them");
}

/* A variable is a default for all launches, so it may be of no use to this one. */
static void settle_sharing(void)
{
    struct sharing_config *sharing = &config->sharing;
    if (sharing->wait < 0) {
        if (config_is_typed(config, OPT_MIN_FREE) && sharing->min_free && !sharing->auto_count)
            say_warning("--min-free does nothing without --gpus auto or --wait");
        if (config_is_typed(config, OPT_MAX_GPUS))
            config_reject(config, OPT_MAX_GPUS,
                          "a job can keep to this limit only by waiting; add --wait");
        sharing->max_gpus = 0;
    }
    /* Inside a job, the variable was meant for the outer launcher, which waits for this one. */
    if (!config_is_typed(config, OPT_DETACH) && env_get(config->env, "GPULAUNCH_JOB_ID"))
        sharing->detach = false;
}

static void settle_signals(void)
{
    AUTO_STRV struct strv names = strv_split(config->signal_list, ", ");
    sigset_t *signals = &config->stop_signals;
    sigemptyset(signals);
    FOR_EACH (name, names) {
        int number = signal_number(*name);
        bool is_reserved = is_one_of(signal_name(number).text,
                                     "SIGKILL SIGSTOP SIGCHLD SIGCONT SIGTSTP SIGPIPE SIGURG");
        if (!number || is_reserved || sigaddset(signals, number) < 0)
            say_warning("--signals-to-handle: '%s' cannot be used as a stop signal, ignored",
                        *name);
    }
    /* Users leave out SIGHUP so that a job survives a logout. These three always stop it. */
    sigaddset(signals, SIGTERM);
    sigaddset(signals, SIGINT);
    sigaddset(signals, SIGQUIT);
}

static void settle_timeouts(void)
{
    bool uses_gpus = command_specs[config->command_id].uses_gpus;
    if (!uses_gpus && !is_given(OPT_CHECK_TIMEOUT))
        config->check.timeout = SHORT_DRIVER_TIMEOUT;
    /* As under torchrun, a bad value turns this limit off. */
    parse_duration(env_get(config->env, "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"),
                   &config->limits.stuck);

    const char *inherited = env_get(config->env, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
    bool given = is_given(OPT_SHUTDOWN_TIMEOUT);
    bool inherits = uses_gpus && has_text(inherited) && !given;
    if (inherits && config_is_valid(config) &&
        !parse_duration(inherited, &config->shutdown_timeout))
        error_set(config->error, EXIT_USAGE,
                  "TORCH_ELASTIC_SHUTDOWN_TIMEOUT='%s': give a number of seconds", inherited);
    if (given || has_text(inherited))
        config->longest_shutdown = config->shutdown_timeout;
    if (is_given(OPT_LINGER))
        config->longest_linger = config->linger;
}

static void settle_restarts(void)
{
    if (!config_is_valid(config))
        return;
    if (config_is_typed(config, OPT_RESTART_ON) && !is_given(OPT_MAX_RESTARTS))
        say_warning("--restart-on does nothing without --max-restarts N, so the job will not be "
                    "restarted");
    /* With c10d, a change of nodes starts the ranks again without a restart. */
    const struct rdzv_settings *rdzv = &config->meeting.rdzv;
    bool may_restart = config->max_restarts || (rdzv->most > 1 && !rdzv->is_static);
    if (config->restart_args.count && config_is_typed(config, OPT_RESTART_ARGS) && !may_restart)
        say_warning("--restart-args does nothing without --max-restarts N, so the job will not be "
                    "restarted");
    if (!same_text(config->restart_on, "fault"))
        return;
    config->restart_on_fault = config->hook || config->program == PROGRAM_NATIVE;
    if (!config->restart_on_fault)
        say_warning("with --no-hook, Python's errors cannot be told apart, so --restart-on fault "
                    "restarts after each");
}

/* The script may have such an option of its own, so this is only a hint. */
static void review_arguments(void)
{
    bool has_chosen = config->count != COUNT_DEFAULT || config->gpus || config->meeting.role ||
                      config->is_host_node;
    if (config->command_id != COMMAND_RUN || has_chosen || !config_is_valid(config))
        return;
    FOR_EACH (word, config->command) {
        int id = option_find(*word);
        if (id == OPT_GPUS || id == OPT_NPROC_PER_NODE)
            say("--%s went to the script, since it comes after it; gpulaunch's own options go "
                "before the script",
                option_specs[id].name);
    }
}

static void settle_output(void)
{
    const char *inherited = env_get(config->env, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
    config->output.prefix =
        text_or(config->output.prefix, text_or(inherited, "[${role_name}${local_rank}]:"));
    /* An empty --notify turns off the variable, or a recorded command. */
    config->notify = text_or(config->notify, NULL);
    if (config->verbose)
        config->verbosity = VERBOSITY_VERBOSE;
    else if (!config->quiet)
        config->verbosity = VERBOSITY_NORMAL;
    messages_verbosity = config->verbosity;
}

static void settle_env(void)
{
    FOR_EACH (entry, config->options->env) {
        AUTO_FREE char *typed = copy_until(*entry, "=");
        AUTO_FREE char *name = parse_clean(typed);
        const char *value = after_prefix(*entry + strlen(typed), "=");
        if (!value)
            value = env_get(config->env, name);
        if (!*name || !consists_of(name, LETTERS DIGITS "_."))
            error_set(config->error, EXIT_USAGE,
                      "--env '%.100s' is not the name of a variable; write --env NAME=VALUE or "
                      "--env NAME, once for each variable",
                      name);
        else if (!value)
            error_set(config->error, EXIT_USAGE,
                      "--env %s: the variable is not set; export it, or write --env %s=VALUE", name,
                      name);
        else /* a script with Windows line endings leaves a carriage return */
            env_set(&config->given_env, name, "%.*s", (int)strlen(value) - is_one_of(value, "*\r"),
                    value);
    }
    if (!config->given_env.count)
        return;
    config->own_env = strv_copy(config->env);
    env_merge(&config->own_env, &config->given_env);
    config->env = config->own_env.items;
}

static void settle_hosts(void)
{
    int count;
    bool repeats_count =
        parse_int(config->nodes.count, 1, INT_MAX, &count) && (size_t)count == config->hosts.count;
    for (enum option_id id = 0; id < OPTION_COUNT; id++)
        if (config_is_typed(config, id) && is_one_of(option_specs[id].name, NOT_WITH_HOSTS) &&
            !(id == OPT_NNODES && repeats_count))
            config_reject(config, id,
                          "this does not work with --hosts or --hostfile, which set up the nodes "
                          "and give the ranks no input; leave it out");
    if (config->command.count && same_text(config->command.items[0], "-"))
        error_set(config->error, EXIT_USAGE,
                  "other hosts cannot read a script from standard input; save it as a file");
}

int config_read(struct config *empty, const struct options *options, const char *invoked_as,
                char *const *env, struct error *err)
{
    config = empty;
    *config = (struct config){
        .command_id = options->command,
        .invoked_as = invoked_as,
        .env = env,
        .options = options,
        .gpus_source = options->sources[OPT_GPUS].text,
        .exec = options->command == COMMAND_EXEC,
        .command = options->operands,
        .is_host_node = env_get(env, HOST_NODE_VARIABLE),
        .longest_shutdown = LONGEST_SHUTDOWN,
        .longest_linger = LONGEST_LINGER,
        .error = err,
    };
    err->exit_code = 0;
    settle_env();
    config_read_values(config);
    if (!config_is_valid(config))
        return -1;
    settle_program();
    settle_output(); /* before the nodes, which tell each other of --notify */
    if (config->hosts.count)
        settle_hosts();
    else
        config_read_nodes(config);
    if (!config->hosts.count && config_is_typed(config, OPT_SSH))
        config_reject(config, OPT_SSH,
                      "it is used only with --hosts or --hostfile; add one of them");
    if (!config->ssh.count)
        config_reject(config, OPT_SSH, "give a command, such as 'ssh -p 2222'");
    settle_auto_gpus();
    settle_sharing();
    settle_signals();
    settle_timeouts();
    settle_restarts();
    review_arguments();
    for (enum option_id id = 0; id < OPTION_COUNT; id++)
        if (config_is_typed(config, id) && id != OPT_ENV)
            option_add_word(&config->typed_options, id, options->values[id]);
    for (size_t i = 0; config_is_typed(config, OPT_ENV) && i < options->env.count; i++)
        option_add_word(&config->typed_options, OPT_ENV, options->env.items[i]);
    return config_is_valid(config) ? 0 : -1;
}
