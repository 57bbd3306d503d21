#include "launcher/job/detach.h"

#include "base/file.h"
#include "base/host.h"
#include "base/shared_server.h"
#include "base/signals.h"
#include "base/spawn.h"
#include "launcher/console/writer.h"
#include "launcher/records/record.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int to_shell = -1;

struct label detach_job_id(void)
{
    static struct label id;
    if (!id.text[0])
        snprintf(id.text, sizeof id.text, "%.8s", random_uuid().text);
    return id;
}

bool detach_is_awaited(void)
{
    return to_shell >= 0;
}

void detach_release(void)
{
    writer_flush(0.2);
    ssize_t unused = write(to_shell, "", 1);
    (void)unused;
    close_at(&to_shell);
}

/* Where the output goes if the records' folder cannot take it, now or later. */
static struct strv spare_paths(const struct config *config)
{
    AUTO_FREE char *here = getcwd(NULL, 0);
    const char *const folders[] = {here, env_get(config->env, "TMPDIR"), "/tmp", "/var/tmp"};
    struct strv paths = {0};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (folders[i] && *folders[i] == '/')
            strv_addf(&paths, "%s/gpulaunch-%s.log", folders[i], detach_job_id().text);
    return paths;
}

static int open_output(struct log_file *log, const struct config *config, const struct strv *spares)
{
    *log = (struct log_file){
        .private_folder = record_folder(config->env, true), .private = true, .fd = -1};
    if (log->private_folder)
        log->path = xformat("%s/%s.log", log->private_folder, detach_job_id().text);
    return log->path && log_file_try(log) ? 0 : log_file_move(log, spares);
}

/* Its end would stop this job too. That of a job which has started tmux would not. */
static bool is_inside_a_job(void)
{
    struct proc above = {.parent = getppid()};
    while (above.parent > 0 && proc_read(above.parent, &above) && !is_shared_server(&above))
        if (strcmp(above.name, "gl-supervisor") == 0)
            return true;
    return false;
}

static void leave_the_terminal(int output)
{
    setsid();
    AUTO_CLOSE int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing >= 0)
        dup2(nothing, STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
}

/* Up to the present end only, since a rank may write faster than the terminal shows. */
static void show_news(int output, off_t *shown)
{
    char bytes[4096];
    off_t end = lseek(output, 0, SEEK_END);
    for (ssize_t length; *shown < end && (length = pread(output, bytes, sizeof bytes, *shown)) > 0;
         *shown += length)
        file_write_all(STDERR_FILENO, bytes, (size_t)length);
}

/* Gives -1 once the job is under way, or else the launcher's exit code. */
static int await_start(pid_t front, int word, int output, const sigset_t *relayed)
{
    AUTO_CLOSE int signals = signals_open(relayed);
    bool interrupted = false;
    for (off_t shown = 0;;) {
        struct pollfd sources[] = {{.fd = signals, .events = POLLIN},
                                   {.fd = interrupted ? -1 : word, .events = POLLIN}};
        poll(sources, COUNT_OF(sources), 50);
        for (int signal; (signal = signals_read(signals, NULL));)
            if (signal != SIGCHLD)
                interrupted |= kill(front, signal) == 0;
        int status;
        bool ended = waitpid(front, &status, WNOHANG) == front;
        bool started = !interrupted && read(word, &(char){0}, 1) == 1;
        show_news(output, &shown);
        if (started || ended)
            return started ? -1 : status_exit_code(status);
    }
}

int detach_run(const struct config *config, supervised_work *work, struct error *err)
{
    static const int stop_signals[] = {SIGINT, SIGTERM, SIGQUIT};
    front_fill_closed_streams();
    if (is_inside_a_job())
        return FAIL(err, EXIT_USAGE,
                    "--detach does not work inside another gpulaunch job, whose end would stop "
                    "this one; leave it out here, or run this script without gpulaunch");
    AUTO_STRV struct strv spares = spare_paths(config);
    __attribute__((cleanup(log_file_free))) struct log_file log;
    if (open_output(&log, config, &spares) < 0)
        return FAIL(err, EXIT_SETUP,
                    "--detach has nowhere to keep the output: %s; set GPULAUNCH_STATE_DIR to a "
                    "folder that you can write to",
                    strerror(errno));
    sigset_t relayed;
    sigemptyset(&relayed);
    sigaddset(&relayed, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        if (!signal_is_ignored(stop_signals[i]))
            sigaddset(&relayed, stop_signals[i]);
    signals_take_over();
    int word[2];
    pid_t front;
    if (pipe2(word, O_CLOEXEC | O_NONBLOCK) < 0 || (front = fork()) < 0)
        return FAIL(err, EXIT_SETUP, "cannot detach: %s; see ulimit -u and ulimit -n",
                    strerror(errno));
    if (front == 0) {
        close(word[0]);
        to_shell = word[1];
        leave_the_terminal(log.fd);
        writer_use_log(log, strv_copy(spares.items));
        log = LOG_FILE_NONE;
        return front_run(config, work);
    }
    int exit_code = await_start(front, word[0], log.fd, &relayed);
    struct label id = detach_job_id();
    if (exit_code > 0) {
        json_auto_t *record = record_read(config->env, id.text);
        if (!record)
            unlink(log.path); /* all of it has been shown */
        return exit_code;
    }
    messages_set_verbosity(config->verbosity);
    if (starts_with(path_name(log.path), id.text))
        say("job %s is in the background; follow it with gpulaunch logs -f %s", id.text, id.text);
    else
        say_warning("job %s is in the background, with its output in %s", id.text, log.path);
    puts(id.text);
    return 0;
}
