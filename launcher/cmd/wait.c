/* `gpulaunch wait`: returns when jobs have ended. It reads their records, so it also works for jobs
 * on other hosts that share the home folder. */
#include "base/abstract_socket.h"
#include "launcher/cmd/commands.h"
#include "launcher/job/detach.h"
#include "launcher/records/folder.h"
#include "launcher/records/show.h"

#define MILLISECONDS_BETWEEN_LOOKS 200

/* A sweep's first jobs may fail before wait begins, and their exit codes then do not count. */
static void warn_of_failed(const struct records *all, const char *oldest_id)
{
    const struct record *oldest = all->items;
    while (strcmp(oldest->id, oldest_id) != 0)
        oldest++;
    for (const struct record *job = all->items; job < all->items + all->count; job++)
        if (job->state == JOB_FAILED && job->ended > oldest->created &&
            strcmp(job->name, oldest->name) == 0)
            say_warning("job %s (%s) has already failed; that does not change the exit code",
                        job->id, job->name);
}

static int find_ids(struct strv *ids, char *const *env, struct records *all, const char *typed,
                    struct error *err)
{
    AUTO_RECORD struct record one = {0};
    AUTO_STRV struct strv live = records_live_ids(all, typed);
    for (size_t i = 0; i < live.count; i++)
        strv_add(ids, live.items[i]);
    if (live.count && typed)
        warn_of_failed(all, live.items[0]);
    if (live.count || !typed)
        return 0;
    if (record_find(&one, env, all, typed, false, err) < 0)
        return -1;
    strv_add(ids, one.id);
    return 0;
}

static void await_end(struct record *job, char *const *env, const char *id)
{
    AUTO_FREE char *lock = xformat(JOB_LOCK_PREFIX "%s", id);
    /* A live job writes its record again if it is removed. */
    while (record_read(job, env, id) ? record_is_live(job) : abstract_is_listening(lock))
        poll(NULL, 0, MILLISECONDS_BETWEEN_LOOKS);
}

/* Gives the job's exit code. */
static int wait_for(char *const *env, const char *id)
{
    AUTO_RECORD struct record job = {0};
    await_end(&job, env, id);
    AUTO_FREE char *name = job.id ? record_describe(&job) : xformat("job %s", id);
    if (job.ended == 0) {
        say_always("%s %s, so its exit code is not known", name,
                   job.state == JOB_LOST ? "is lost: its launcher was killed, or its host rebooted"
                                         : "no longer has a current record");
        return EXIT_SETUP;
    }
    AUTO_FREE char *error = show_error(job.cause.kind ? job.cause.message : "");
    if (job.cause.exit_code)
        say_always("%s ended with exit code %d: %s", name, job.cause.exit_code, error);
    else
        say("%s succeeded", name);
    return job.cause.exit_code;
}

int command_wait(const struct config *config, struct error *err)
{
    const struct strv *typed = &config->command;
    AUTO_RECORDS struct records all = records_read(config->env, typed->count ? SIZE_MAX : 0);
    AUTO_STRV struct strv ids = {0};
    for (size_t i = 0; i < typed->count || !i; i++)
        if (find_ids(&ids, config->env, &all, typed->items[i], err) < 0)
            return -1;
    /* Inside a job, waiting for that job would never end. */
    const char *outer = is_inside_a_job() ? env_get(config->env, "GPULAUNCH_JOB_ID") : NULL;
    AUTO_STRV struct strv done = {0};
    strv_add(&done, outer ? outer : "");
    if (ids.count > 1 && !outer)
        say("waiting for %zu jobs", ids.count);
    int exit_code = 0;
    for (size_t i = 0; i < ids.count; i++) {
        if (strv_has(&done, ids.items[i]))
            continue;
        strv_add(&done, ids.items[i]);
        int own = wait_for(config->env, ids.items[i]);
        exit_code = exit_code ? exit_code : own;
    }
    if (done.count == 1)
        say("you have no %sjob on this host to wait for", outer ? "other " : "");
    return exit_code;
}
