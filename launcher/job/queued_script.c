#include "launcher/job/queued_script.h"

#include "base/blocking.h"
#include "base/file.h"
#include "launcher/process/supervisor.h"

#define SECONDS_TO_COMPILE 30
#define MOST_FILES_READ 100 /* a shell's pattern can name thousands */
#define LARGEST_FILE_READ (1 << 20)
#define MOST_WARNINGS 10

extern const char compile_script_py[];

/* A text file that is saved again unchanged keeps its version. Reading a pipe would take its data
 * from the ranks. `place` points to the file's place among those of the command. */
static void *read_version(const char *path, const void *place)
{
    struct stat info;
    if (stat(path, &info) < 0)
        return NULL;
    errno = 0;
    if (!S_ISREG(info.st_mode) || file_is_open_as(&info, STDOUT_FILENO) ||
        file_is_open_as(&info, STDERR_FILENO))
        return NULL;
    long long size = info.st_size;
    if (*(const size_t *)place < MOST_FILES_READ && size <= LARGEST_FILE_READ) {
        AUTO_FREE char *text = file_read("%s", path);
        if (text && strlen(text) == (size_t)size)
            return xformat("%lld %x", size, text_checksum(text));
    }
    return xformat("%lld %lld.%ld", size, (long long)info.st_mtim.tv_sec, info.st_mtim.tv_nsec);
}

/* Reads the version of each path, and warns of those that had another. Before the first call their
 * values are true. */
static void read_versions(json_t *versions)
{
    int warnings = 0;
    size_t files = 0;
    const char *path;
    json_t *before;
    json_object_foreach (versions, path, before) {
        if (json_is_null(before))
            continue;
        AUTO_FREE char *version = blocking_call(read_version, path, &files, sizeof files);
        if (!version && errno == ETIMEDOUT)
            break;
        const char *old = json_string_value(before);
        files += old || version;
        bool has_changed = old && (version ? !same_text(version, old) : errno == ENOENT);
        if (has_changed && ++warnings <= MOST_WARNINGS)
            say_warning(version
                            ? "'%s' was edited while the job waited; the job gets the new version"
                            : "'%s' was removed while the job waited",
                        path);
        json_object_set_new_nocheck(versions, path, encode_text(version));
    }
    if (warnings > MOST_WARNINGS)
        say_warning("%d more of the command's files have changed too", warnings - MOST_WARNINGS);
}

/* Any of these in a word could be a path: a part of a list, of argparse's @PATH or of a shell
 * command; all of it; or the value in --config=PATH. */
static void add_possible_paths(json_t *versions, const char *word)
{
    AUTO_STRV struct strv paths = strv_split(word, " \t\n=,@;'\"[]");
    strv_add(&paths, text_or(after_prefix(strchr(word, '='), "="), word));
    strv_add(&paths, word);
    FOR_EACH (path, paths)
        json_object_set_new_nocheck(versions, *path, json_true());
}

/* What job->program will run, if that is a Python; or NULL. */
static const char *python_script(const struct job *job)
{
    char *const *words = job->config->command.items;
    if (job->config->program != PROGRAM_NATIVE)
        return words[0];
    if (!starts_with(path_name(words[0]), "python") || !words[1])
        return NULL;
    const char *script = words[same_text(words[1], "-u") ? 2 : 1];
    return script && *script != '-' ? script : NULL;
}

/* NULL if Python has no answer, which is no reason to refuse the job. */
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

int queued_script_check(json_t *versions, const struct job *job, struct error *err)
{
    const char *to_compile = python_script(job);
    json_auto_t *answer = to_compile ? compile(job, to_compile) : NULL;
    if (*field_text(answer, "error"))
        return FAIL(err, 1, "%s cannot compile the script, so the job was not queued:\n%.2000s",
                    job->program, field_text(answer, "error"));
    FOR_EACH (word, job->config->command)
        add_possible_paths(versions, *word);
    add_possible_paths(versions, field_text(answer, "path")); /* that of a module */
    read_versions(versions);
    return supervisor_check_stop(err);
}

void queued_script_compare(json_t *versions)
{
    read_versions(versions);
    json_object_clear(versions);
}
