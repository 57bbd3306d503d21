#include "launcher/process/warden.h"

#include "base/kill_children.h"
#include "base/shared_server.h"
#include "base/signals.h"
#include "base/spawn.h"
#include "base/task.h"
#include "launcher/console/messages.h"
#include "launcher/process/supervisor.h"
#include "launcher/process/tmpdir.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void subreaper_become(const char *name)
{
    setsid();
    /* A name without "gpulaunch", so that `killall -9 gpulaunch` leaves someone to clean up. */
    prctl(PR_SET_NAME, name);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    /* A stopped process would not see its parent's pipe close. */
    prctl(PR_SET_PDEATHSIG, SIGCONT);
}

void subreaper_kill_all(void)
{
    if (!kill_all_children(EMERGENCY_KILL_SECONDS)) {
        AUTO_PIDS struct pids left = job_children(NULL);
        AUTO_TEXT struct text text = {0};
        describe_survivors(&text, &left);
        say_warning("%s", text_get(&text));
    }
}

/* Gives the supervisor's wait status, or -1 if the front died first. */
static int watch(const struct config *config, pid_t supervisor, int commands)
{
    sigset_t wanted = supervisor_signals(config);
    AUTO_CLOSE int signals = signals_open(&wanted);
    for (;;) {
        int status;
        if (waitpid(supervisor, &status, WNOHANG) == supervisor)
            return status;
        /* No events are asked of the pipe: its bytes are the supervisor's, its end is for both. */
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

int warden_main(const struct config *config, supervised_work *work, int commands)
{
    subreaper_become("gl-warden");
    int lifeline[2];
    pid_t supervisor;
    if (pipe2(lifeline, O_CLOEXEC) < 0 || (supervisor = fork()) < 0) {
        say_always("cannot start the supervisor: %s; see the limits on processes and open files "
                   "(ulimit -u, ulimit -n)",
                   strerror(errno));
        return EXIT_SETUP;
    }
    if (supervisor == 0) {
        close(lifeline[1]);
        return supervisor_main(config, work, commands, lifeline[0]);
    }
    close(lifeline[0]);
    int status = watch(config, supervisor, commands);
    if (status >= 0 && WIFEXITED(status)) {
        /* It has swept, and named whatever it could not kill; unless it ran out of memory. */
        kill_all_children(0.5);
        return WEXITSTATUS(status);
    }
    subreaper_kill_all();
    struct task *pruning = task_start_or_run(prune, (void *)config->env);
    task_wait(pruning, 1);
    task_drop(&pruning, NULL);
    if (status < 0)
        return EXIT_SIGNAL_BASE + SIGKILL;
    say_always("the job was ended because the launcher's supervisor (pid %d) was killed by %s",
               supervisor, signal_name(WTERMSIG(status)).text);
    return status_exit_code(status);
}
