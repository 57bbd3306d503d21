#include "base/spawn.h"

#include "base/parse.h"

#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>

/* From 1 on, as Linux numbers them on x86-64 and aarch64. sigabbrev_np needs glibc 2.32. */
#define NAMES                                                                                      \
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP " \
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"

struct label signal_name(int number)
{
    AUTO_STRV struct strv names = strv_split(NAMES, " ");
    if (number > 0 && (size_t)number <= names.count)
        return make_label("SIG%s", names.items[number - 1]);
    return make_label("signal %d", number);
}

int signal_number(const char *typed)
{
    AUTO_FREE char *clean = parse_clean(typed);
    const char *name = strncasecmp(clean, "SIG", 3) == 0 ? clean + 3 : clean;
    int number;
    for (number = 1; number <= SIGSYS; number++)
        if (strcasecmp(name, signal_name(number).text + 3) == 0)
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

static struct rlimit inherited_files;

void spawn_raise_file_limit(void)
{
    if (getrlimit(RLIMIT_NOFILE, &inherited_files) == 0)
        setrlimit(RLIMIT_NOFILE,
                  &(struct rlimit){inherited_files.rlim_max, inherited_files.rlim_max});
}

static int place_descriptors(const int *wanted)
{
    /* Move all out of the way first: one source may be another's destination. */
    int moved[SPAWN_FDS];
    for (int fd = 0; fd < SPAWN_FDS; fd++) {
        if (wanted[fd] == SPAWN_INHERIT)
            continue;
        int source = wanted[fd] == SPAWN_NULL ? open("/dev/null", O_RDWR | O_CLOEXEC) : wanted[fd];
        if (source < 0 || (moved[fd] = fcntl(source, F_DUPFD_CLOEXEC, SPAWN_FDS)) < 0)
            return -1;
    }
    for (int fd = 0; fd < SPAWN_FDS; fd++)
        if (wanted[fd] != SPAWN_INHERIT && dup2(moved[fd], fd) < 0)
            return -1;
    return 0;
}

/* Other threads may hold locks at the fork, so only system calls from here on. */
static _Noreturn void exec_in_child(const struct spawn *spawn, const struct kill_pipe *kill_pipe,
                                    pid_t parent, int report)
{
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (kill_pipe_set_group(kill_pipe, getpid()) == 0)
        kill_pipe_enable(kill_pipe);
    if (getppid() != parent)
        _exit(EXIT_SETUP); /* the parent died before PR_SET_PDEATHSIG */
    if (report < SPAWN_FDS)
        report = fcntl(report, F_DUPFD_CLOEXEC, SPAWN_FDS);
    if (place_descriptors(spawn->fds) == 0) {
        if (spawn->takes_terminal)
            ioctl(STDIN_FILENO, TIOCSCTTY, 0);
        if (spawn->cpus)
            sched_setaffinity(0, spawn->cpus_size, spawn->cpus);
        if (spawn->readable)
            prctl(PR_SET_PTRACER, parent);
        if (inherited_files.rlim_max)
            setrlimit(RLIMIT_NOFILE, &inherited_files);
        /* Other ignored signals stay ignored, for nohup. We need SIGTERM to stop the child. */
        signal(SIGTERM, SIG_DFL);
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        execve(spawn->program ? spawn->program : "/proc/self/exe", spawn->argv, spawn->env);
    }
    int cause = errno;
    ssize_t unused = write(report, &cause, sizeof cause);
    (void)unused;
    if (cause == EMFILE)
        _exit(EXIT_SETUP);
    _exit(cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

/* Those of malloc and libuv make each start slower, and a child that only execs needs neither. */
static pid_t fork_without_handlers(void)
{
    return (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
}

int spawn_child(const struct spawn *spawn, struct child *child, struct error *err)
{
    *child = (struct child){.exec_fd = -1, .kill_pipe = KILL_PIPE_NONE};
    int report[2] = {-1, -1};
    pid_t parent = getpid();
    pid_t pid = -1;
    if (kill_pipe_open(&child->kill_pipe) == 0 && pipe2(report, O_CLOEXEC | O_NONBLOCK) == 0)
        pid = fork_without_handlers();
    if (pid == 0)
        exec_in_child(spawn, &child->kill_pipe, parent, report[1]);
    close_at(&report[1]);
    child->exec_fd = report[0];
    if (pid < 0) {
        error_set(err, EXIT_SETUP, "cannot start %s: %s; " SEE_LIMITS, spawn->argv[0],
                  strerror(errno));
        child_release(child);
        return -1;
    }
    child->pid = pid;
    child->running = true;
    return 0;
}

void child_ended(struct child *child, int status)
{
    child->running = false;
    child->status = status;
    child->ended_at = clock_now();
    if (read(child->exec_fd, &child->exec_errno, sizeof child->exec_errno) < 0)
        child->exec_errno = 0;
    close_at(&child->exec_fd);
}

void child_release(struct child *child)
{
    close_at(&child->exec_fd);
    kill_pipe_release(&child->kill_pipe);
}

int status_exit_code(int status)
{
    return WIFSIGNALED(status) ? EXIT_SIGNAL_BASE + WTERMSIG(status) : WEXITSTATUS(status);
}

char *status_describe(int status)
{
    if (WIFSIGNALED(status))
        return xformat("was killed by %s", signal_name(WTERMSIG(status)).text);
    return xformat("exited with code %d", WEXITSTATUS(status));
}
