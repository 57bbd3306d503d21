#include "launcher/ranks/interpreter.h"

#include "base/file.h"
#include "base/parse.h"
#include "base/text.h"

#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int exit_code_for(int cause)
{
    return cause == ENOENT || cause == ENOTDIR ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

static char *python_in(const char *prefix)
{
    static const char *const names[] = {"python", "python3"};
    for (size_t i = 0; prefix && *prefix && i < COUNT_OF(names); i++) {
        AUTO_FREE char *path = xformat("%s/bin/%s", prefix, names[i]);
        if (path_check_program(path) == 0)
            return xstrdup(path);
    }
    return NULL;
}

static char *named_python(const struct config *config, const char *name, const char *source,
                          struct error *err)
{
    char *path = path_find_program(name, env_get(config->env, "PATH"));
    int cause = errno;
    if (!path && !(path = python_in(name)))
        error_set(err, exit_code_for(cause), "%s '%s': %s; give the path of a Python interpreter",
                  source, name, strerror(cause));
    return path;
}

static bool has_torch(const char *prefix)
{
    AUTO_TEXT struct text pattern = {0};
    for (const char *c = prefix; *c; c++)
        text_printf(&pattern, "%s%c", strchr("*?[\\", *c) ? "\\" : "", *c);
    text_printf(&pattern, "/lib*/python3*/*-packages/torch");
    glob_t found;
    bool any = glob(pattern.data, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return any;
}

static char *python_beside(const char *invoked_as)
{
    if (!strchr(invoked_as, '/'))
        return NULL;
    AUTO_FREE char *folder = path_folder(invoked_as);
    AUTO_FREE char *real = realpath(folder, NULL);
    if (!real || strcmp(path_name(real), "bin") != 0)
        return NULL;
    AUTO_FREE char *prefix = path_folder(real);
    return has_torch(prefix) ? python_in(prefix) : NULL;
}

/* With both a virtual and a conda environment active, the one activated last leads PATH. */
static char *active_python(char *const *env)
{
    const char *prefixes[] = {env_get(env, "VIRTUAL_ENV"), env_get(env, "CONDA_PREFIX")};
    const char *path = env_get(env, "PATH");
    bool conda_first = false;
    if (prefixes[0] && prefixes[1] && path) {
        AUTO_FREE char *venv_bin = xformat("%s/bin", prefixes[0]);
        AUTO_FREE char *conda_bin = xformat("%s/bin", prefixes[1]);
        const char *conda = strstr(path, conda_bin);
        conda_first = conda && strstr(path, venv_bin) > conda;
    }
    char *python = python_in(prefixes[conda_first]);
    return python ? python : python_in(prefixes[!conda_first]);
}

char *program_find_python(const struct config *config, struct error *err)
{
    const char *inherited = env_get(config->env, "PYTHON_EXEC");
    if (config->python)
        return named_python(config, config->python, "--python", err);
    if (inherited && *inherited)
        return named_python(config, inherited, "PYTHON_EXEC", err);
    const char *search = env_get(config->env, "PATH");
    char *path = python_beside(config->invoked_as);
    path = path ? path : active_python(config->env);
    path = path ? path : path_find_program("python3", search);
    path = path ? path : path_find_program("python", search);
    if (!path)
        error_set(
            err, EXIT_NOT_FOUND,
            "there is no python3 or python on PATH; activate your environment, or give --python");
    return path;
}

static const char *script_advice(const struct config *config, const char *script)
{
    if (strchr(script, '\r'))
        return "the name holds a carriage return: save the shell script with Unix line endings";
    if (starts_with(script, "\xe2\x80\x93") || starts_with(script, "\xe2\x80\x94"))
        return "it begins with a typographic dash: an option begins with two hyphens";
    if (config->sharing.wait > 0 && parse_duration(script, &(double){0}))
        return "a limit on the wait follows an equals sign, as in --wait=10m";
    for (int command = COMMAND_CHECK; command < COMMAND_COUNT; command++)
        if (strcmp(script, command_names[command]) == 0)
            return "a command of gpulaunch is the first word, before any option";
    AUTO_FREE char *on_path = path_find_program(script, env_get(config->env, "PATH"));
    if (on_path && starts_with(path_name(script), "python"))
        return "leave it out: gpulaunch starts Python itself";
    if (on_path)
        return "for a program, add --no-python";
    return strpbrk(script, "./") ? "check the path; for a module, add -m"
                                 : "for a module, add -m; gpulaunch --help lists the commands";
}

static int check_script(const struct config *config, struct error *err)
{
    const char *script = config->command.items[0];
    /* "-" is standard input, and "$" may be a macro. Python also runs a path inside a zip file. */
    if (strcmp(script, "-") == 0 || strchr(script, '$') || access(script, R_OK) == 0 ||
        errno == ENOTDIR)
        return 0;
    int cause = errno;
    AUTO_FREE char *folder = getcwd(NULL, 0);
    return FAIL(err, exit_code_for(cause), "cannot open the script '%s' from %s: %s; %s", script,
                folder ? folder : "a deleted folder", strerror(cause),
                script_advice(config, script));
}

char *program_explain(const char *path, int cause, bool exists)
{
    const char *advice = "check the name and PATH";
    if (cause == EACCES)
        advice = "make it executable with chmod +x";
    else if (cause == EMFILE)
        advice = "see ulimit -n";
    else if (cause == ENOEXEC)
        advice = "a script needs a #! line, and a program must be built for this machine";
    else if (cause == ENOENT && exists && strchr(path, '/'))
        advice = "the interpreter on its #! line is missing, or the file has Windows line endings";
    else if (cause == ENOENT && exists)
        advice = "for a program in this folder, write ./ before its name";
    return xformat("cannot run '%s': %s; %s", path, strerror(cause), advice);
}

char *program_find(const struct config *config, struct error *err)
{
    if (config->program == PROGRAM_SCRIPT && check_script(config, err) < 0)
        return NULL;
    if (config->program != PROGRAM_NATIVE)
        return program_find_python(config, err);
    const char *name = config->command.items[0];
    char *path = path_find_program(name, env_get(config->env, "PATH"));
    if (!path) {
        int cause = errno;
        AUTO_FREE char *why =
            config->sharing.wait > 0 && parse_duration(name, &(double){0})
                ? xformat("cannot run '%s'; %s", name, script_advice(config, name))
                : program_explain(name, cause, access(name, F_OK) == 0);
        error_set(err, exit_code_for(cause), "%s", why);
    }
    return path;
}
