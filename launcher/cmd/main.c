#include "base/file.h"
#include "base/secret.h"
#include "health/checks/checks.h"
#include "health/gpus/monitor_helper.h"
#include "launcher/cmd/commands.h"
#include "launcher/config/completion.h"
#include "launcher/config/help.h"
#include "launcher/config/rdzv_conf.h"

#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define HELPER_FLAG "--gpulaunch-helper="

static const struct {
    const char *name;
    int (*main)(void);
} helpers[] = {
    {"inventory", inventory_helper_main}, {"monitor", monitor_helper_main},
    {"probe", probe_helper_main},         {"software", software_helper_main},
    {"host", host_helper_main},           {"name", name_helper_main},
};

static int (*const commands[COMMAND_COUNT])(const struct config *config, struct error *err) = {
    [COMMAND_RUN] = command_run,   [COMMAND_CHECK] = command_check,
    [COMMAND_EXEC] = command_run,  [COMMAND_PS] = command_ps,
    [COMMAND_LOGS] = command_logs, [COMMAND_STACKS] = command_stacks,
    [COMMAND_STOP] = command_stop, [COMMAND_CLEAN] = command_clean,
};

static int dispatch(enum command command, const char *invoked_as, char *const *args,
                    struct error *err)
{
    AUTO_OPTIONS struct options options = {0};
    AUTO_CONFIG struct config config = {0};
    if (options_parse(&options, command, args, environ, err) < 0)
        return -1;
    if (options.values[OPT_HELP]) {
        help_print(command);
        return 0;
    }
    if (options.values[OPT_VERSION]) {
        puts("gpulaunch " GPULAUNCH_VERSION);
        return 0;
    }
    if (options.values[OPT_PRINT_COMPLETION])
        return completion_print(options.values[OPT_PRINT_COMPLETION], err);
    if (config_read(&config, &options, invoked_as, environ, err) < 0)
        return -1;
    secret_remember(config.meeting.rdzv.secret);
    bool launches = (command == COMMAND_RUN || command == COMMAND_EXEC) && config.command.count;
    if ((launches || command == COMMAND_CHECK) && config_find_files(&config, launches, err) < 0)
        return -1;
    return commands[command](&config, err);
}

int main(int argc, char **argv)
{
    if (argc < 1)
        return EXIT_USAGE;
    for (size_t i = 0; argc == 2 && starts_with(argv[1], HELPER_FLAG) && i < COUNT_OF(helpers); i++)
        if (strcmp(argv[1] + strlen(HELPER_FLAG), helpers[i].name) == 0) {
            prctl(PR_SET_NAME, "gl-helper"); /* or ps would call it "exe" */
            return helpers[i].main();
        }
    secret_remember(env_get(environ, SECRET_VARIABLE));
    secret_remember_words(argv);
    enum command command = COMMAND_RUN;
    char *const *args = argv + 1;
    AUTO_FREE char *word = argc > 1 ? xstrndup(argv[1], strcspn(argv[1], "\r")) : NULL;
    /* torchrun has no commands, so under its name every such word is a script. */
    for (size_t i = 0;
         argc > 1 && strcmp(path_name(argv[0]), "torchrun") != 0 && i < COUNT_OF(commands); i++) {
        if (strcmp(word, command_names[i]) == 0) {
            command = (enum command)i;
            args++;
        }
    }
    struct error err = {0};
    int exit_code = dispatch(command, argv[0], args, &err);
    if (exit_code >= 0)
        return exit_code;
    say_always("%s", err.text);
    return err.exit_code;
}
