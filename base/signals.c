#include "base/signals.h"

#include "base/parse.h"

#include <sys/signalfd.h>

#define NAMED(name) [SIG##name] = #name

/* sigabbrev_np needs glibc 2.32. */
static const char *const names[] = {
    NAMED(HUP),    NAMED(INT),  NAMED(QUIT),  NAMED(ILL),  NAMED(TRAP), NAMED(ABRT),
    NAMED(BUS),    NAMED(FPE),  NAMED(KILL),  NAMED(USR1), NAMED(SEGV), NAMED(USR2),
    NAMED(PIPE),   NAMED(ALRM), NAMED(TERM),  NAMED(CHLD), NAMED(CONT), NAMED(STOP),
    NAMED(TSTP),   NAMED(TTIN), NAMED(TTOU),  NAMED(URG),  NAMED(XCPU), NAMED(XFSZ),
    NAMED(VTALRM), NAMED(PROF), NAMED(WINCH), NAMED(IO),   NAMED(PWR),  NAMED(SYS),
};

struct label signal_name(int number)
{
    struct label label;
    if (number > 0 && (size_t)number < COUNT_OF(names) && names[number])
        snprintf(label.text, sizeof label.text, "SIG%s", names[number]);
    else
        snprintf(label.text, sizeof label.text, "signal %d", number);
    return label;
}

int signal_number(const char *typed)
{
    AUTO_FREE char *clean = parse_clean(typed);
    const char *name = strncasecmp(clean, "SIG", 3) == 0 ? clean + 3 : clean;
    int number;
    for (number = 1; (size_t)number < COUNT_OF(names); number++)
        if (names[number] && strcasecmp(name, names[number]) == 0)
            return number;
    return parse_int(clean, 1, SIGRTMAX, &number) ? number : 0;
}

void signals_take_over(void)
{
    sigset_t all;
    sigfillset(&all);
    /* A blocked fault kills without running a handler, so sanitizers could not report it. */
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGFPE);
    sigdelset(&all, SIGILL);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
}

bool signal_is_ignored(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

int signals_open(const sigset_t *signals)
{
    return signalfd(-1, signals, SFD_CLOEXEC | SFD_NONBLOCK);
}

int signals_read(int fd, pid_t *sender)
{
    struct signalfd_siginfo info;
    if (read(fd, &info, sizeof info) != sizeof info)
        return 0;
    if (sender)
        *sender = (pid_t)info.ssi_pid;
    return (int)info.ssi_signo;
}
