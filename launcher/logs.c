#include "launcher/logs.h"

#include "base/file.h"
#include "base/host.h"
#include "launcher/console.h"
#include "launcher/record.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool logs_matter(const struct output_config *output, int ranks)
{
    for (int rank = 0; rank < ranks; rank++)
        if ((output->redirects[rank] & ~output->tee[rank]) ||
            (output->tee[rank] && output->hidden[rank]))
            return true;
    return output->duplicates[0].count || output->duplicates[1].count;
}

static char *default_log_dir(char *const *env)
{
    AUTO_FREE char *state = record_state_folder(env);
    return state ? xformat("%s/logs", state) : xstrdup("gpulaunch-logs");
}

static void point_latest_at(const char *log_dir, const char *name)
{
    AUTO_FREE char *latest = xformat("%s/latest", log_dir);
    AUTO_FREE char *draft = xformat("%s/.latest.%s", log_dir, name);
    struct stat info;
    if (lstat(latest, &info) == 0 && !S_ISLNK(info.st_mode))
        return; /* the user's own */
    if (symlink(name, draft) == 0 && rename(draft, latest) < 0)
        unlink(draft);
}

static char *make_in(const char *log_dir, const char *run_id)
{
    AUTO_FREE char *name = xformat("%.200s_%.8s", run_id, random_uuid().text);
    for (char *slash = name; (slash = strchr(slash, '/'));)
        *slash = '_';
    AUTO_FREE char *path = xformat("%s/%s", log_dir, name);
    if (file_make_folders(log_dir) < 0 || mkdir(path, 0700) < 0)
        return NULL;
    point_latest_at(log_dir, name);
    return realpath(path, NULL); /* a rank may change its folder */
}

/* A full disk costs the logs, and not the job. */
static int refuse_folder(const char *chosen, struct error *err)
{
    if (!chosen || errno == ENOSPC || errno == EDQUOT)
        return 0;
    return FAIL(err, EXIT_USAGE, "--log-dir '%s': %s; name a folder that you can write to", chosen,
                strerror(errno));
}

int logs_check_folder(const struct config *config, struct error *err)
{
    const char *chosen = config->output.log_dir;
    if (!chosen || config->dry_run || strcmp(chosen, "/dev/null") == 0 ||
        (file_make_folders(chosen) == 0 && access(chosen, W_OK | X_OK) == 0))
        return 0;
    return refuse_folder(chosen, err);
}

int logs_make_run_folder(char **folder, const struct config *config, int ranks, const char *run_id,
                         const char *scratch, struct error *err)
{
    const char *chosen = config->output.log_dir;
    *folder = NULL;
    if (chosen && strcmp(chosen, "/dev/null") == 0)
        return 0;
    if (chosen || logs_matter(&config->output, ranks)) {
        AUTO_FREE char *log_dir = chosen ? xstrdup(chosen) : default_log_dir(config->env);
        if ((*folder = make_in(log_dir, run_id))) {
            say("logs: %s", *folder);
            return 0;
        }
        if (refuse_folder(chosen, err) < 0)
            return -1;
        say_warning("cannot make a folder for the logs in '%s': %s; the output goes to the console",
                    log_dir, strerror(errno));
        return 0;
    }
    *folder = scratch ? xstrdup(scratch) : NULL;
    return 0;
}

char *logs_make_attempt_folder(const char *run_folder, int attempt, int ranks)
{
    if (!run_folder)
        return NULL;
    AUTO_FREE char *folder = xformat("%s/attempt_%d", run_folder, attempt);
    for (int rank = 0; rank < ranks; rank++) {
        AUTO_FREE char *own = xformat("%s/%d", folder, rank);
        if ((rank == 0 && mkdir(folder, 0777) < 0) || mkdir(own, 0777) < 0) {
            say_warning("cannot make '%s': %s; this attempt has no log or error files", own,
                        strerror(errno));
            return NULL;
        }
    }
    return xstrdup(folder);
}
