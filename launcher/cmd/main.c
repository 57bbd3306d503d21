/* The entry point: runs a helper, or reads the command line and calls the command. */
#include "base/file.h"
#include "base/host.h"
#include "base/secret.h"
#include "health/checks/checks.h"
#include "health/ranks/python_stack.h"
#include "launcher/cluster/host_node.h"
#include "launcher/cmd/commands.h"
#include "launcher/console/console.h"
#include "launcher/hosts/agent.h"
#include "launcher/hosts/commands.h"
#include "launcher/hosts/ssh.h"
#include "launcher/job/notify.h"
#include "rendezvous/store/server.h"

#include <sys/prctl.h>

static const struct {
    const char *name;
    int (*main)(void);
} helpers[] = {
    {"inventory", inventory_helper_main},
    {"monitor", monitor_helper_main},
    {"probe", probe_helper_main},
    {"software", software_helper_main},
    {"host", host_helper_main},
    {"stack", py_spy_helper_main},
    {"store", store_helper_main},
    {"notify", notify_helper_main},
    {"ssh", ssh_helper_main},
    {"agent", agent_helper_main},
};

static int (*const commands[])(const struct config *config, struct error *err) = {
#define COMMAND(id, function, ...) function,
#include "launcher/config/commands.def"
};

static int run_command(char *const *argv, struct error *err)
{
    /* A command wins over a file of the same name, so that `gpulaunch show >show` launches nothing.
     * torchrun has no commands, so under its name every such word is a script. */
    bool is_torchrun = same_text(path_name(*argv), "torchrun");
    int command = is_torchrun ? -1 : command_find(or_empty(argv[1]));
    char *const *args = argv + 1;
    if (command < 0)
        command = COMMAND_RUN;
    else
        args++;
    AUTO_OPTIONS struct options options = {0};
    AUTO_CONFIG struct config config = {0};
    if (options_parse(&options, (enum command)command, args, environ, err) < 0)
        return -1;
    int printed = help_print_requested(&options, err);
    if (printed)
        return MIN(printed, 0);
    struct rerun_config rerun = {0};
    if (command == COMMAND_RERUN) { /* it becomes the launch that it stands for */
        AUTO_STRV struct strv recorded = {0};
        command = rerun_prepare(&recorded, &rerun, &options, err);
        options_free(&options);
        if (command < 0 ||
            options_parse(&options, (enum command)command, recorded.items, environ, err) < 0)
            return -1;
    }
    if (config_read(&config, &options, *argv, environ, err) < 0)
        return -1;
    config.rerun = rerun;
    const struct command_spec *spec = &command_specs[command];
    if (spec->takes_one_job && config.command.count > 1)
        return FAIL(err, EXIT_USAGE, "%s takes one job, but was also given '%s'", spec->name,
                    config.command.items[1]);
    if (spec->launches && !config.dry_run && !config.sharing.detach)
        output_discard_if_closed();
    user_name_may_block = command == COMMAND_PS || command == COMMAND_CLEAN;
    secret_remember(config.meeting.rdzv.secret);
    unsetenv(HOST_NODE_VARIABLE);
    if (config.hosts.count && spec->launches)
        return launch_on_hosts(&config, err);
    bool tasks_meet = config.meeting.role == SLURM_UNDECIDED;
    int exit_code = tasks_meet ? srun_tasks_divide(&config, err) : 0;
    if (exit_code != 0)
        return exit_code;
    if (config.meeting.role == SLURM_IDLE_TASK)
        return srun_task_wait(&config, tasks_meet);
    AUTO_CLOSE int announced = config.meeting.role ? srun_task_announce(&config) : -1;
    return commands[command](&config, err);
}

int main(int argc, char **argv)
{
    if (argc < 1)
        return EXIT_USAGE;
    const char *helper = after_prefix(argv[1], "--gpulaunch-helper=");
    for (size_t i = 0; argc == 2 && i < COUNT_OF(helpers); i++)
        if (same_text(helper, helpers[i].name)) {
            prctl(PR_SET_NAME, "gl-helper"); /* otherwise ps shows "exe" */
            return helpers[i].main();
        }
    output_check_at_exit();
    host_node_open();
    secret_remember(env_get(environ, SECRET_VARIABLE));
    secret_remember_words(environ, true);
    secret_remember_words(argv, false);
    struct error err = {0};
    int exit_code = run_command(argv, &err);
    if (exit_code >= 0)
        return exit_code;
    if (argc > 1 && ends_in_blank(argv[argc - 1]))
        say_always(BLANK_AFTER_BACKSLASH);
    say_failure("%s", err.text);
    return err.exit_code;
}
