#include "launcher/job/queued_script.h"

#include "base/file.h"
#include "launcher/process/file_task.h"
#include "launcher/process/supervisor.h"

#define SECONDS_TO_COMPILE 30

extern const char compile_script_py[];

/* Reading a pipe would take the script from the ranks. */
static char *read_regular_file(char *const *args)
{
    struct stat info;
    return stat(args[0], &info) == 0 && S_ISREG(info.st_mode) ? file_read("%s", args[0]) : NULL;
}

static char *read_script(const char *path)
{
    return file_task_run(read_regular_file, (const char *[]){path, NULL});
}

/* Which Python another launcher will use is not known, so its script is not compiled. */
static char *script_among(const struct strv *command)
{
    for (size_t i = 0; i < command->count; i++) {
        const char *suffix = strrchr(command->items[i], '.');
        if (suffix && (strcmp(suffix, ".py") == 0 || strcmp(suffix, ".sh") == 0))
            return xstrdup(command->items[i]);
    }
    return NULL;
}

/* What job->program will run, if that is a Python; or NULL. */
static const char *python_script(const struct job *job)
{
    char *const *words = job->config->command.items;
    if (job->config->program != PROGRAM_NATIVE)
        return words[0];
    if (!starts_with(path_name(words[0]), "python") || !words[1])
        return NULL;
    const char *script = words[strcmp(words[1], "-u") == 0 ? 2 : 1];
    return script && *script != '-' ? script : NULL;
}

/* NULL if Python gives no answer, which is no reason to refuse the job. */
static json_t *compile(const struct job *job, const char *script)
{
    const struct config *config = job->config;
    AUTO_STRV struct strv env = strv_copy(config->env);
    env_set(&env,
            config->program == PROGRAM_MODULE ? "GPULAUNCH_COMPILE_MODULE"
                                              : "GPULAUNCH_COMPILE_FILE",
            "%s", script);
    struct question question;
    struct error err;
    question_open(&question,
                  &(struct helper_spec){.name = "compile",
                                        .python = job->program,
                                        .source = compile_script_py,
                                        .env = env.items},
                  NULL);
    json_t *answer = question_finish(&question, SECONDS_TO_COMPILE, &err);
    if (!answer)
        say_verbose("the script was not compiled: Python %s", err.text);
    return answer;
}

int queued_script_check(struct queued_script *script, const struct job *job, struct error *err)
{
    const struct config *config = job->config;
    const char *to_compile = python_script(job);
    json_auto_t *answer = to_compile ? compile(job, to_compile) : NULL;
    if (*field_text(answer, "error"))
        return FAIL(err, 1, "%s cannot compile the script, so the job was not queued:\n%.2000s",
                    job->program, field_text(answer, "error"));
    if (config->program == PROGRAM_NATIVE)
        script->path = script_among(&config->command);
    else
        script->path = xstrdup(config->program == PROGRAM_SCRIPT ? config->command.items[0]
                                                                 : field_text(answer, "path"));
    script->text = script->path ? read_script(script->path) : NULL;
    return supervisor_check_stop(err);
}

void queued_script_compare(const struct queued_script *script)
{
    if (!script->text)
        return;
    AUTO_FREE char *text = read_script(script->path);
    if (!text && errno == ENOENT)
        say_warning("'%s' was removed while the job waited", script->path);
    else if (text && strcmp(text, script->text) != 0)
        say_warning("'%s' was edited while the job waited; the job runs the edited script",
                    script->path);
}

void queued_script_free(struct queued_script *script)
{
    free(script->path);
    free(script->text);
}
