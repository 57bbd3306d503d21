/* `gpulaunch wait`: returns when jobs have ended. It reads their records, so it also works for jobs
 * on other hosts that share the home folder. A sweep is read again after each wait, since jobs may
 * have joined it, or taken the places of others. */
#include "base/abstract_socket.h"
#include "launcher/cmd/commands.h"
#include "launcher/job/detach.h"
#include "launcher/records/sweep.h"

#define MILLISECONDS_BETWEEN_LOOKS 200
#define IDS_SHOWN 5
#define NO_CODE ", so its exit code is not known"

/* The jobs whose results count. Those of `asked` that are also in `sweeps` stand for their sweeps.
 * `outer` is the job that this process is in, which cannot end first; or NULL. */
static struct selection list_members(const struct records *records, const struct selection *asked,
                                     const struct selection *sweeps, const char *outer)
{
    struct selection members = {0};
    FOR_EACH (one, *asked) {
        AUTO_SELECTION struct selection jobs = {0};
        if (selection_get(sweeps, (*one)->id))
            jobs = sweep_members(&records->all, *one);
        else
            selection_add(&jobs, *one);
        FOR_EACH (job, jobs)
            if (!same_text(outer, (*job)->id) && !selection_get(&members, (*job)->id))
                selection_add(&members, *job);
    }
    return members;
}

static void await_result(struct record *job, char *const *env)
{
    AUTO_FREE char *name = record_describe(job);
    for (int pause = 0; record_is_live(job); pause = MILLISECONDS_BETWEEN_LOOKS) {
        say_progress("waiting for %s, which is %s", name, job_state_names[job->state]);
        poll(NULL, 0, pause);
        /* A live job writes its record again if that is removed. */
        if (!record_read(job, env, job->id) &&
            !abstract_is_listening(make_label(JOB_LOCK_PREFIX "%s", job->id).text)) {
            job->state = JOB_UNKNOWN;
            job->last_seen = clock_read(CLOCK_REALTIME);
        }
    }
    if (job->state == JOB_LOST)
        say_failure("%s is lost: its launcher was killed, or its host rebooted" NO_CODE, name);
    else if (job->ended == 0)
        say_failure("%s no longer has a current record" NO_CODE, name);
    else if (record_is_out_of_reach(job))
        say_failure("%s: %s", name, job->cause->message);
    else if (job->exit_code)
        say_failure("%s ended with exit code %d: %s", name, job->exit_code,
                    job->cause ? job->cause->summary : "");
    else
        say_success("%s succeeded", name);
}

/* Waits for the members, and reports those that are not in `done`. Returns whether any was live. */
static bool await_members(const struct selection *members, struct selection *done, char *const *env)
{
    size_t live = 0;
    FOR_EACH (job, *members)
        live += record_is_live(*job);
    if (live && members->count > 1)
        say("waiting for %zu job%s", live, plural(live));
    FOR_EACH (job, *members)
        if (!selection_get(done, (*job)->id)) {
            await_result(*job, env);
            selection_add(done, *job);
        }
    return live;
}

/* As "3 jobs: 1 succeeded, 2 failed (cb92d9dc, 330c4793)". */
static void say_counts(const struct selection *members)
{
    AUTO_TEXT struct text line = {0};
    for (enum job_state state = 0; job_state_names[state]; state++) {
        AUTO_TEXT struct text ids = {0};
        size_t count = 0;
        FOR_EACH (job, *members)
            if ((*job)->state == state && count++ < IDS_SHOWN)
                text_item(&ids, ", ", "%s", (*job)->id);
        if (count)
            text_item(&line, ", ", "%zu %s", count, job_state_names[state]);
        if (count && state != JOB_SUCCEEDED)
            text_printf(&line, " (%s%s)", ids.data, count > IDS_SHOWN ? ", ..." : "");
    }
    say("%zu job%s: %s", members->count, plural(members->count), line.data);
}

int command_wait(const struct config *config, struct error *err)
{
    const char *outer = is_inside_a_job() ? env_get(config->env, "GPULAUNCH_JOB_ID") : NULL;
    AUTO_RECORDS struct records records = {config->env, .typed = config->command};
    AUTO_SELECTION struct selection asked = {0}, sweeps = {0}, members = {0}, done = {0};
    records_read(&records, 0);
    if (!config->command.count)
        asked = records_live(&records, NULL);
    FOR_EACH (word, config->command) {
        struct record *job = sweep_latest(&records, *word);
        if (job)
            selection_add(&sweeps, job);
        else if (!(job = record_find(&records, "wait", *word, CHOOSE_ONLY_LIVE, err)))
            return -1;
        selection_add(&asked, job);
    }
    for (;; records_read(&records, 0)) {
        selection_free(&members);
        members = list_members(&records, &asked, &sweeps, outer);
        if (!await_members(&members, &done, config->env) || !sweeps.count)
            break;
    }
    if (!members.count)
        say("you have no %sjob on this host to wait for", has_text(outer) ? "other " : "");
    else if (members.count > 1 || sweeps.count)
        say_counts(&members);
    FOR_EACH (job, members) {
        if ((*job)->ended == 0)
            return EXIT_SETUP;
        if ((*job)->exit_code)
            return (*job)->exit_code;
    }
    return 0;
}
