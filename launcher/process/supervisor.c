#include "launcher/process/supervisor.h"

#include "base/blocking.h"
#include "base/loop.h"
#include "launcher/console/console.h"
#include "launcher/process/tmpdir.h"

#include <sys/prctl.h>

/* In seconds. */
#define SAME_CTRL_C 0.1      /* timeout, sudo and `uv run` deliver one Ctrl-C twice */
#define SAME_AS_SLURMS 1     /* a wrapper passes on its own copy of Slurm's signal */
#define STALLED_CONSOLE 5    /* a console that has taken nothing for this long is blocked */
#define LAST_LINES 0.5       /* for our own lines, once the console has been given up */
#define WAIT_AFTER_A_STOP 10 /* the longest wait for a disk or the console after a stop signal */
#define WAIT_AFTER_ANOTHER 1 /* the same, if one comes during the wait, or after two Ctrl-Cs */

static struct {
    const struct supervision *supervision;
    int commands;
    int signals;
    struct stop_requests stop;
    double last_ctrl_c;
    struct {
        double at;    /* by clock_now */
        bool relayed; /* the front's copy has come since */
    } from_slurm[NSIG];
    bool gave_up_on_console;
} self;

void (*supervisor_on_pause)(void);
void (*supervisor_on_stop)(void);
void (*supervisor_signal_ranks)(int signal) = children_signal_ranks;

sigset_t supervision_signals(const struct supervision *supervision)
{
    sigset_t set = supervision->stop_signals;
    sigaddset(&set, SIGUSR1);
    sigaddset(&set, SIGUSR2);
    sigaddset(&set, SIGTSTP);
    sigaddset(&set, SIGWINCH);
    for (int signal = 1; signal < SIGRTMIN; signal++)
        if (signal != SIGTERM && signal_is_ignored(signal))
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
        AUTO_NUMBERS struct numbers left = job_children(NULL);
        AUTO_TEXT struct text text = {0};
        describe_survivors(&text, &left);
        say_warning("%s", text_get(&text));
    }
}

static void request_stop(int signal)
{
    if (!self.stop.first) {
        self.stop.first = signal;
        self.stop.began = loop_now();
    }
    self.stop.latest = signal;
    self.stop.count++;
    loop_pause_clock(false);
    if (supervisor_on_stop)
        supervisor_on_stop();
}

void supervisor_request_stop(void)
{
    request_stop(SIGTERM);
}

/* slurmstepd signals either every process, or with proctrack/cgroup only the task. If it has
 * signalled us, then it has signalled the ranks too, and we must not pass that signal on. */
static void note_signal_from_slurm(int signal)
{
    self.from_slurm[signal].at = clock_now();
    self.from_slurm[signal].relayed = false;
    if (!supervision_stops_on(self.supervision, signal))
        return;
    self.stop.from_slurm = true;
    children_note_stop_signal(signal);
}

static bool ranks_have_it(int signal)
{
    double at = self.from_slurm[signal].at;
    bool same = at > 0 && (!self.from_slurm[signal].relayed || clock_now() < at + SAME_AS_SLURMS);
    self.from_slurm[signal].relayed = true;
    return same;
}

static void handle_relayed_signal(int signal)
{
    if (signal == SIGINT && (!self.stop.ctrl_cs || clock_now() - self.last_ctrl_c > SAME_CTRL_C)) {
        self.stop.ctrl_cs++;
        self.last_ctrl_c = clock_now();
    }
    if (supervision_stops_on(self.supervision, signal)) {
        request_stop(signal);
    } else if (signal == SIGTSTP || signal == SIGCONT) {
        /* The kernel discards SIGTSTP in a group that has no terminal. */
        children_signal_job(signal == SIGTSTP ? SIGSTOP : SIGCONT);
        loop_pause_clock(signal == SIGTSTP);
        if (supervisor_on_pause)
            supervisor_on_pause();
    } else if (signal == SIGWINCH) {
        children_signal_job(signal);
    } else if (!ranks_have_it(signal) && supervisor_signal_ranks) {
        supervisor_signal_ranks(signal); /* sent to the group, it would kill DataLoader workers */
    }
}

/* The front or the warden was killed, so kill the whole job now. */
static void on_orphaned(void *unused)
{
    (void)unused;
    subreaper_kill_all();
    other_groups_refresh();
    tmpdir_close(tmpdir_in_use);
    writer_flush(0.1);
    _exit(EXIT_SIGNAL_BASE + SIGKILL);
}

/* A scheduler or pkill signals the front too, which relays it. So a signal that comes here directly
 * is not forwarded to the ranks, and does not count as a second Ctrl-C. */
static void on_signal(void *unused)
{
    (void)unused;
    pid_t sender;
    for (int signal, reads = 0; reads < NSIG && (signal = signals_read(self.signals, &sender));
         reads++) {
        if (sender && sender == self.supervision->slurmstepd)
            note_signal_from_slurm(signal);
        if (signal == SIGCHLD)
            children_reap(sender); /* of several deaths, the kernel keeps the first one's pid */
        else if (supervision_stops_on(self.supervision, signal) && !self.stop.first)
            request_stop(signal);
    }
}

/* Read once, and handle each signal once, so that a flood of signals cannot block the loop. */
static void on_command(void *unused)
{
    unsigned char signals[4096];
    on_signal(unused);
    ssize_t length = read(self.commands, signals, sizeof signals);
    for (ssize_t i = 0; i < length; i++)
        if (!memchr(signals + i + 1, signals[i], (size_t)(length - i - 1)))
            handle_relayed_signal(signals[i]);
    if (length == 0)
        on_orphaned(unused);
}

/* The start of a wait for a disk or the console, which a stop signal must shorten. */
struct wait_start {
    double began;
    int requests; /* to stop, until then */
};

static bool should_end_wait(const struct wait_start *start)
{
    bool asked_again = self.stop.count != start->requests || self.stop.ctrl_cs >= 2;
    return self.stop.first &&
           loop_now() >= start->began + (asked_again ? WAIT_AFTER_ANOTHER : WAIT_AFTER_A_STOP);
}

bool supervisor_wait_until(bool (*is_over)(void *), void *context, double seconds)
{
    struct wait_start start = {loop_now(), self.stop.count};
    double deadline = start.began + seconds;
    while (!is_over(context)) {
        if (loop_now() >= deadline || should_end_wait(&start))
            return false;
        supervisor_wait(deadline);
    }
    return true;
}

static bool should_give_up(const struct wait_start *start, struct backlog backlog)
{
    bool is_stalled = backlog.stalled_for >= STALLED_CONSOLE;
    double waited = loop_now() - start->began;
    if (!backlog.only_copy)
        return should_end_wait(start) || (is_stalled && waited > STALLED_CONSOLE);
    /* Without a Ctrl-C, a reader that makes progress gets as long as a checkpoint. */
    bool is_hurried = self.stop.ctrl_cs || self.stop.count != start->requests ||
                      waited >= self.supervision->longest_shutdown;
    return should_end_wait(start) && (is_stalled || is_hurried);
}

void supervisor_flush_output(void)
{
    struct wait_start start = {loop_now(), self.stop.count};
    bool announced = false;
    while (!self.gave_up_on_console && !writer_flush(0)) {
        struct backlog backlog = writer_backlog();
        struct label size = show_size(backlog.only_copy);
        if (should_give_up(&start, backlog)) {
            self.gave_up_on_console = true;
            writer_discard();
            if (backlog.only_copy)
                output_note_loss("the console is blocked, and did not accept the last %s",
                                 size.text);
            else
                say_warning("the console is blocked, so the end of the output was dropped");
        } else if (backlog.only_copy && !announced && loop_now() > start.began + STALLED_CONSOLE) {
            say_always("waiting for the console to accept the last %s of output, which is not "
                       "saved in a file; Ctrl-C drops it",
                       size.text);
            announced = true;
        } else {
            supervisor_wait(INFINITY);
        }
    }
    writer_flush(LAST_LINES);
}

static int run_work(int warden_pipe, struct error *err)
{
    if (loop_open(err) < 0)
        return -1;
    sigset_t wanted = supervision_signals(self.supervision);
    self.signals = signals_open(&wanted);
    bool hears_signals = self.signals >= 0 && loop_watch(self.signals, on_signal, NULL) &&
                         loop_watch(self.commands, on_command, NULL);
    if (!hears_signals || !loop_watch(warden_pipe, on_orphaned, NULL))
        return FAIL(err, EXIT_SETUP, "cannot watch for signals: %s; see ulimit -n",
                    strerror(errno));
    blocking_waiter = supervisor_wait_until;
    if (!kill_pipe_works())
        say_warning(
            "this kernel does not signal a process group when a pipe closes: if all three of "
            "gpulaunch's processes are killed at once, the ranks' children will keep running");
    if (!is_subreaper())
        say_warning("this kernel does not support subreapers: a daemon, or the child of "
                    "a rank that succeeded, may keep running after the job");
    writer_set_idle(false);
    return self.supervision->work(self.supervision->context, err);
}

int supervisor_main(const struct supervision *supervision, int commands, int warden_pipe)
{
    subreaper_become("gl-supervisor");
    spawn_raise_file_limit();
    self.supervision = supervision;
    self.commands = commands;
    struct error err;
    int exit_code = run_work(warden_pipe, &err);
    if (exit_code < 0)
        say_always("%s", err.text);
    supervisor_flush_output();
    other_groups_refresh(); /* our exit triggers the kill pipes; none may hit a shared server */
    return exit_code < 0 ? err.exit_code : exit_code;
}

void supervisor_wait(double deadline)
{
    blocking_waiter = NULL; /* a callback must not run the loop */
    loop_turn(deadline);
    blocking_waiter = supervisor_wait_until;
    children_end_turn();
}

bool supervisor_keep_waiting(double deadline)
{
    if (self.stop.first || loop_now() >= deadline)
        return false;
    supervisor_wait(deadline);
    return true;
}

void supervisor_pause(double seconds)
{
    int requests = self.stop.count;
    for (double until = loop_now() + seconds; loop_now() < until && self.stop.count == requests;)
        supervisor_wait(until);
}

const struct stop_requests *supervisor_stop_requests(void)
{
    return &self.stop;
}

int supervisor_check_stop(struct error *err)
{
    while (loop_is_paused())
        supervisor_wait(INFINITY);
    if (!self.stop.first)
        return 0;
    return FAIL(err, EXIT_SIGNAL_BASE + self.stop.first, "stopped by %s",
                signal_name(self.stop.first).text);
}

void supervisor_kill_children(enum scope scope, double seconds)
{
    double began = loop_now();
    double deadline = began + seconds;
    while (children_remain(scope)) {
        children_kill(scope);
        if (loop_now() >= deadline) {
            children_abandon(scope);
            break;
        }
        /* SIGCHLD ends this wait, but no signal announces a newly adopted orphan. The pause grows,
         * since on an overloaded host many launchers that scan /proc keep their own children from
         * dying. */
        supervisor_wait(fmin(deadline, loop_now() + fmax(0.01, 4 * (loop_now() - began))));
    }
    children_close_scope(scope);
}
