#include "launcher/job/detach.h"

#include "base/file.h"
#include "launcher/console/console.h"
#include "launcher/process/front.h"
#include "launcher/records/folder.h"

#define SHOW_EVERY_MS 50 /* poll cannot wait for a file to grow */

const struct log_file *detach_create_log(char *const *env, const char *job_id)
{
    struct strv paths = {0};
    char *records = record_main_folder(env);
    if (records)
        strv_addf(&paths, "%s/%s.log", records, job_id);
    AUTO_FREE char *here = getcwd(NULL, 0);
    const char *const folders[] = {here, env_get(env, "TMPDIR"), "/tmp", "/var/tmp"};
    FOR_ARRAY (folder, folders, COUNT_OF(folders))
        if (starts_with(*folder, "/"))
            strv_addf(&paths, "%s/gpulaunch-%s.log", *folder, job_id);
    return writer_create_log(paths, records);
}

bool is_inside_a_job(void)
{
    struct proc above = {.parent = getppid()};
    while (above.parent > 0 && proc_read(above.parent, &above) && !is_shared_server(&above))
        if (strcmp(above.name, "gl-supervisor") == 0)
            return true;
    return false;
}

static void leave_the_terminal(void)
{
    setsid();
    AUTO_CLOSE int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing >= 0)
        dup2(nothing, STDIN_FILENO);
    writer_use_log();
}

/* Returns -1 once the job has started, or else the launcher's exit code. */
static int await_start(const struct supervision *supervision, pid_t front, int ready, int output)
{
    sigset_t wanted = supervision_signals(supervision);
    AUTO_CLOSE int signals = signals_open(&wanted);
    bool interrupted = false;
    for (off_t shown = 0;;) {
        struct pollfd sources[] = {{.fd = signals, .events = POLLIN},
                                   {.fd = interrupted ? -1 : ready, .events = POLLIN}};
        poll(sources, COUNT_OF(sources), SHOW_EVERY_MS);
        /* The job is meant to outlive the terminal, so SIGHUP is not passed on. */
        for (int signal; (signal = signals_read(signals, NULL));)
            if (signal != SIGHUP && supervision_stops_on(supervision, signal))
                interrupted |= kill(front, signal) == 0;
        int status;
        bool ended = waitpid(front, &status, WNOHANG) == front;
        bool started = !interrupted && read(ready, &(char){0}, 1) == 1;
        file_copy_new(output, &shown, STDERR_FILENO);
        if (started)
            return -1;
        if (ended)
            return status_exit_code(status);
    }
}

int detach_run(const struct supervision *supervision, const char *job_id, int *to_shell,
               struct error *err)
{
    if (is_inside_a_job())
        return FAIL(err, EXIT_USAGE,
                    "--detach does not work inside another gpulaunch job, whose end would stop "
                    "this one; leave it out here, or run this script without gpulaunch");
    const struct log_file *log = detach_create_log(environ, job_id);
    if (!log)
        return FAIL(err, EXIT_SETUP,
                    "--detach has nowhere to keep the output: %s; set GPULAUNCH_STATE_DIR to a "
                    "folder that you can write to",
                    strerror(errno));
    signals_take_over();
    int ready[2];
    pid_t front;
    if (pipe2(ready, O_CLOEXEC | O_NONBLOCK) < 0 || (front = fork()) < 0)
        return FAIL(err, EXIT_SETUP, "cannot detach: %s; see ulimit -u and ulimit -n",
                    strerror(errno));
    if (front == 0) {
        close(ready[0]);
        *to_shell = ready[1];
        leave_the_terminal();
        return front_run(supervision);
    }
    int exit_code = await_start(supervision, front, ready[0], log->fd);
    AUTO_RECORD struct record record = {.state = JOB_UNKNOWN};
    bool has_record = record_read(&record, environ, job_id);
    if (exit_code > 0) {
        if (!has_record)
            unlink(log->path); /* all of it has been shown */
        return exit_code;
    }
    if (!starts_with(path_name(log->path), job_id))
        say_warning("job %s is in the background, with its output in %s", job_id, log->path);
    else if (record.state != JOB_QUEUED) /* the job has said that itself */
        say("job %s is in the background; follow it with gpulaunch logs -f %s", job_id, job_id);
    AUTO_FREE char *line = xformat("%s\n", job_id);
    if (output_print(line) < 0)
        say_warning("job %s has started, though its id could not be printed", job_id);
    return 0;
}
