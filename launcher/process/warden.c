#include "launcher/process/warden.h"

#include "base/kill_children.h"
#include "base/signals.h"
#include "base/task.h"
#include "launcher/console/messages.h"
#include "launcher/process/supervisor.h"
#include "launcher/process/tmpdir.h"

#include <poll.h>
#include <sys/wait.h>

/* Gives the supervisor's wait status, or -1 if the front died first. */
static int watch(const struct supervision *supervision, pid_t supervisor, int commands)
{
    sigset_t wanted = supervision_signals(supervision);
    AUTO_CLOSE int signals = signals_open(&wanted);
    for (;;) {
        int status;
        if (waitpid(supervisor, &status, WNOHANG) == supervisor)
            return status;
        /* Poll the pipe only for POLLHUP: its data is for the supervisor. */
        struct pollfd sources[] = {{.fd = commands}, {.fd = signals, .events = POLLIN}};
        poll(sources, COUNT_OF(sources), signals < 0 ? 100 : -1);
        if (sources[0].revents)
            return -1;
        for (int signal, reads = 0; reads < NSIG && (signal = signals_read(signals, NULL)); reads++)
            if (signal != SIGCHLD)
                kill(supervisor, signal);
    }
}

static void prune(void *env)
{
    tmpdir_prune(env);
}

int warden_main(const struct supervision *supervision, int commands)
{
    subreaper_become("gl-warden");
    int warden_pipe[2];
    pid_t supervisor;
    if (pipe2(warden_pipe, O_CLOEXEC) < 0 || (supervisor = fork()) < 0) {
        say_always("cannot start the supervisor: %s; " SEE_LIMITS, strerror(errno));
        return EXIT_SETUP;
    }
    if (supervisor == 0) {
        close(warden_pipe[1]);
        return supervisor_main(supervision, commands, warden_pipe[0]);
    }
    close(warden_pipe[0]);
    int status = watch(supervision, supervisor, commands);
    if (status >= 0 && WIFEXITED(status)) {
        /* The supervisor has already killed the job, unless it ran out of memory. */
        kill_all_children(0.5);
        return WEXITSTATUS(status);
    }
    subreaper_kill_all();
    struct task *pruning = task_start_or_run(prune, (void *)supervision->env);
    task_wait(pruning, 1);
    task_drop(&pruning, NULL);
    if (status < 0)
        return EXIT_SIGNAL_BASE + SIGKILL;
    say_always("the job was ended because the launcher's supervisor (pid %d) was killed by %s",
               supervisor, signal_name(WTERMSIG(status)).text);
    return status_exit_code(status);
}
