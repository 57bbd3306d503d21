/* `gpulaunch check`: finds the files that the options name, then runs launcher/check/full.h. */
#include "launcher/check/full.h"
#include "launcher/cmd/commands.h"
#include "launcher/job/nodes.h"
#include "launcher/ranks/interpreter.h"

static int find_files(struct full_check_input *input, struct error *err)
{
    const struct config *config = input->config;
    if (config->command.count)
        return FAIL(err, EXIT_USAGE,
                    "check takes no script, but was given '%s'; to launch a script named check, "
                    "write ./check",
                    config->command.items[0]);
    if (config->check.junit &&
        !(input->junit = result_file_check("--junit", config->check.junit, config->env, err)))
        return -1;
    if (program_check_libraries(&config->check, err) < 0)
        return -1;
    if (program_find_python_to_check(config, &input->python, &input->why_no_python, err) < 0)
        return FAIL(err, EXIT_USAGE, "%s", err->text);
    return 0;
}

int command_check(const struct config *config, struct error *err)
{
    struct full_check_input input = {.config = config, .reduce = nodes_reduce};
    int result =
        find_files(&input, err) < 0 ? -1 : command_supervise(config, full_check_run, &input);
    free(input.python);
    free(input.why_no_python);
    result_file_free(&input.junit);
    return result;
}
