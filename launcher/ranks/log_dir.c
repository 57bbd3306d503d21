#include "launcher/ranks/log_dir.h"

#include "base/file.h"
#include "base/host.h"
#include "launcher/console/log_file.h"
#include "launcher/process/file_task.h"
#include "launcher/records/folder.h"

bool logs_have_only_copy(const struct output_config *output, int ranks)
{
    for (int rank = 0; rank < ranks; rank++)
        if ((output->redirects[rank] & ~output->tee[rank]) ||
            (output->tee[rank] && output->hidden[rank]))
            return true;
    return output->duplicates[0].count || output->duplicates[1].count;
}

static bool has_files(const struct output_config *output, int ranks)
{
    for (int rank = 0; rank < ranks; rank++)
        if (output->redirects[rank] || output->tee[rank])
            return true;
    return false;
}

static void point_latest_at(const char *log_dir, const char *name)
{
    AUTO_FREE char *latest = xformat("%s/latest", log_dir);
    AUTO_FREE char *draft = xformat("%s/.latest.%s", log_dir, name);
    struct stat info;
    if (lstat(latest, &info) == 0 && !S_ISLNK(info.st_mode))
        return; /* it is the user's own file or folder */
    if (symlink(name, draft) == 0 && rename(draft, latest) < 0)
        unlink(draft);
}

/* `args`: the run's folder; then, optionally, the attempt's folder and its number of ranks. */
static char *make_folders(char *const *args)
{
    AUTO_FREE char *log_dir = path_folder(args[0]);
    bool is_new = access(args[0], F_OK) < 0;
    if (log_make_folder(args[0], args[0]) < 0)
        return NULL;
    if (is_new)
        point_latest_at(log_dir, path_name(args[0]));
    for (long rank = args[1] ? strtol(args[2], NULL, 10) : 0; rank-- > 0;) {
        AUTO_FREE char *own = xformat("%s/%ld", args[1], rank);
        if (file_make_folders(own) < 0)
            return NULL;
    }
    return realpath(args[0], NULL);
}

/* Absolute, since a rank may change its folder. */
static char *name_run_folder(const struct config *config, const char *run_id)
{
    AUTO_FREE char *state = record_state_folder(config->env);
    AUTO_FREE char *fallback = state ? xformat("%s/logs", state) : xstrdup("gpulaunch-logs");
    const char *log_dir = config->output.log_dir ? config->output.log_dir : fallback;
    AUTO_FREE char *here = *log_dir == '/' ? NULL : getcwd(NULL, 0);
    AUTO_FREE char *name = xformat("%.200s_%.8s", run_id, random_uuid().text);
    for (char *slash = name; (slash = strchr(slash, '/'));)
        *slash = '_';
    return xformat("%s%s%s/%s", here ? here : "", here ? "/" : "", log_dir, name);
}

/* A full or stalled disk may recover, so it does not fail the job. */
static int refuse_folder(const char *chosen, struct error *err)
{
    if (!chosen || errno == ENOSPC || errno == EDQUOT || errno == ETIMEDOUT)
        return 0;
    return FAIL(err, EXIT_USAGE, "--log-dir '%s': %s; name a folder that you can write to", chosen,
                strerror(errno));
}

int logs_check_folder(const struct config *config, struct error *err)
{
    const char *chosen = config->output.log_dir;
    if (!chosen || config->dry_run || logs_are_discarded(&config->output) ||
        (file_make_folders(chosen) == 0 && access(chosen, W_OK | X_OK) == 0))
        return 0;
    return refuse_folder(chosen, err);
}

bool logs_are_discarded(const struct output_config *output)
{
    return output->log_dir && strcmp(output->log_dir, "/dev/null") == 0;
}

int logs_make_run_folder(char **folder, const struct config *config, int ranks, const char *run_id,
                         struct error *err)
{
    const struct output_config *output = &config->output;
    *folder = NULL;
    if (logs_are_discarded(output) || !(output->log_dir || logs_have_only_copy(output, ranks)))
        return 0;
    AUTO_FREE char *path = name_run_folder(config, run_id);
    if ((*folder = file_task_run(make_folders, (const char *[]){path, NULL}))) {
        say("logs: %s", *folder);
        if (!has_files(output, ranks))
            say("--log-dir alone writes no output to files; add --tee 3 (files and console) or "
                "--redirects 3 (files only)");
        return 0;
    }
    if (refuse_folder(output->log_dir, err) < 0)
        return -1;
    say_warning("cannot make the logs' folder '%s' for now: %s", path, strerror(errno));
    *folder = xstrdup(path);
    return 0;
}

bool logs_make_attempt_folder(const char *run_folder, const char *folder, int ranks)
{
    AUTO_FREE char *count = xformat("%d", ranks);
    AUTO_FREE char *made =
        file_task_run(make_folders, (const char *[]){run_folder, folder, count, NULL});
    return made != NULL;
}
