#include "launcher/job/error_file.h"

#include "base/file.h"
#include "base/secret.h"
#include "launcher/process/file_task.h"

/* NULL for a file that is absent or was cut short. */
static json_t *load(const struct plan *plan, int local_rank)
{
    AUTO_FREE char *path = plan_error_file(plan, local_rank);
    AUTO_FREE char *content = *path ? file_task_read(path) : NULL;
    int cause = errno;
    json_t *record = content ? json_loads(content, 0, NULL) : NULL;
    secret_hide_in_json(record);
    errno = content ? 0 : cause;
    return record;
}

/* Without a text, it removes the file. */
static char *replace(char *const *args)
{
    struct stat info;
    if (args[1])
        return file_replace(args[0], args[1]) == 0 ? xstrdup("") : NULL;
    if (stat(args[0], &info) == 0 && S_ISREG(info.st_mode) &&
        (lstat(args[0], &info) < 0 || S_ISLNK(info.st_mode) || unlink(args[0]) < 0))
        file_write(args[0], O_TRUNC, "");
    return NULL;
}

void error_file_read(struct rank_watch *watch)
{
    errno = 0;
    for (size_t i = 0; i < watch->count && errno != ETIMEDOUT; i++) {
        struct rank_state *rank = &watch->states[i];
        json_auto_t *record =
            rank->exception || rank->stopped || !rank->status ? NULL : load(watch->plan, (int)i);
        const json_t *message = json_object_get(record, "message");
        const char *text =
            json_is_string(message) ? json_string_value(message) : field_text(message, "message");
        if (!*text)
            continue;
        size_t length = strcspn(text, ": \n");
        bool typed = starts_with(text + length, ": ");
        AUTO_FREE char *type = typed ? xstrndup(text, length) : xstrdup("an error");
        rank->exception = json_pack("{ss ss s[]}", "type", type, "text",
                                    typed ? text + length + 2 : text, "frames");
    }
}

void error_file_write_cause(const struct cause *cause, const struct plan *plan)
{
    const char *path = env_get(plan->config->env, "TORCHELASTIC_ERROR_FILE");
    if (!path || !*path || (!cause->kind && plan->membership.restarts == 0))
        return;
    if (!cause->kind) {
        free(file_task_run(replace, (const char *[]){path, NULL}));
        return;
    }
    int local_rank = cause->rank - plan->membership.first_rank;
    json_auto_t *record = local_rank < 0 || local_rank >= plan->membership.local_ranks
                              ? NULL
                              : load(plan, local_rank);
    if (!json_object_get(record, "message")) {
        AUTO_FREE char *stamp = xformat("%lld", (long long)time(NULL));
        json_decref(record);
        record = json_pack("{s{so s{ss ss}}}", "message", "message", encode_text(cause->message),
                           "extraInfo", "py_callstack", "", "timestamp", stamp);
    }
    json_object_set_new(json_object_get(record, "message"), "errorCode",
                        json_integer(cause->exit_code));
    AUTO_FREE char *text = encode_line(record);
    AUTO_FREE char *written = file_task_run(replace, (const char *[]){path, text, NULL});
    if (!written)
        say_warning("cannot write TORCHELASTIC_ERROR_FILE '%s': %s", path, strerror(errno));
}
