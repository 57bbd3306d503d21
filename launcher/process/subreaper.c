#include "launcher/process/subreaper.h"

#include "base/kill_children.h"
#include "base/shared_server.h"
#include "base/signals.h"
#include "launcher/console/messages.h"

#include <sys/prctl.h>

sigset_t supervision_signals(const struct supervision *supervision)
{
    static const int passed_on[] = {SIGUSR1, SIGUSR2, SIGTSTP, SIGWINCH};
    sigset_t set = supervision->stop_signals;
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&set, passed_on[i]);
    for (int signal = 1; signal < SIGRTMIN; signal++)
        if (signal != SIGTERM && sigismember(&set, signal) == 1 && signal_is_ignored(signal))
            sigdelset(&set, signal);
    sigaddset(&set, SIGCHLD);
    return set;
}

bool supervision_stops_on(const struct supervision *supervision, int signal)
{
    return sigismember(&supervision->stop_signals, signal) == 1;
}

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
