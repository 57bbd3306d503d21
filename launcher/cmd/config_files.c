#include "launcher/cmd/config_files.h"

#include "launcher/ranks/interpreter.h"
#include "launcher/ranks/log_dir.h"
#include "launcher/records/result_file.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

static int check_libraries(const struct check_config *config, struct error *err)
{
    const char *const libraries[][2] = {{"--nccl-lib", config->nccl_lib},
                                        {"--cudart-lib", config->cudart_lib}};
    for (size_t i = 0; i < COUNT_OF(libraries); i++)
        if (libraries[i][1] && strchr(libraries[i][1], '/') && access(libraries[i][1], R_OK) < 0)
            return FAIL(err, EXIT_USAGE, "%s '%s': %s; give the path of the library's file",
                        libraries[i][0], libraries[i][1], strerror(errno));
    return 0;
}

/* `check` and `exec` do without one, unless --python named it. */
static int find_python_to_check(struct config *config, struct error *err)
{
    if (config->no_python || (config->files.python = program_find_python(config, err)))
        return 0;
    config->files.why_no_python = xstrdup(err->text);
    return config->python ? -1 : 0;
}

int config_find_files(struct config *config, bool launches, struct error *err)
{
    struct config_files *files = &config->files;
    const char *result = launches ? config->report : config->check.junit;
    if (result && !(files->result = result_file_check(launches ? "--report" : "--junit", result,
                                                      config->env, err)))
        return -1;
    if (check_libraries(&config->check, err) < 0)
        return -1;
    if (!launches)
        return find_python_to_check(config, err) < 0 ? FAIL(err, EXIT_USAGE, "%s", err->text) : 0;
    if ((config->exec && find_python_to_check(config, err) < 0) ||
        !(files->program = program_find(config, err)))
        return -1;
    if (config->program != PROGRAM_NATIVE)
        files->python = xstrdup(files->program);
    /* So that it is refused now, and not after a night in the queue. */
    return config->sharing.wait >= 0 ? logs_check_folder(config, err) : 0;
}
