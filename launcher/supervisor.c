#include "launcher/supervisor.h"

#include "base/clock.h"
#include "base/signals.h"
#include "base/sweep.h"
#include "launcher/children.h"
#include "launcher/console.h"
#include "launcher/escapees.h"
#include "launcher/loop.h"
#include "launcher/outlet.h"
#include "launcher/scratch.h"
#include "launcher/warden.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

/* timeout, sudo and `uv run` deliver one Ctrl-C twice. */
#define SAME_CTRL_C 0.1

static struct {
    const struct config *config;
    int commands;
    int lifeline;
    int signals;
    struct stop_requests stop;
    double last_ctrl_c;
} self;

sigset_t supervisor_signals(const struct config *config)
{
    static const int passed_on[] = {SIGUSR1, SIGUSR2, SIGTSTP, SIGWINCH};
    sigset_t set = config->stop_signals;
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&set, passed_on[i]);
    for (int signal = 1; signal < SIGRTMIN; signal++)
        if (signal != SIGTERM && sigismember(&set, signal) == 1 && signal_is_ignored(signal))
            sigdelset(&set, signal);
    sigaddset(&set, SIGCHLD);
    return set;
}

bool supervisor_stops_on(const struct config *config, int signal)
{
    return sigismember(&config->stop_signals, signal) == 1;
}

static void request_stop(int signal)
{
    self.stop.first = self.stop.first ? self.stop.first : signal;
    self.stop.latest = signal;
    self.stop.count++;
    loop_pause_clock(false);
}

void supervisor_request_stop(void)
{
    request_stop(SIGTERM);
}

static void obey(int signal)
{
    if (signal == SIGINT && (!self.stop.ctrl_cs || clock_now() - self.last_ctrl_c > SAME_CTRL_C)) {
        self.stop.ctrl_cs++;
        self.last_ctrl_c = clock_now();
    }
    if (supervisor_stops_on(self.config, signal)) {
        request_stop(signal);
    } else if (signal == SIGTSTP || signal == SIGCONT) {
        /* The kernel discards SIGTSTP in a group that has no terminal. */
        children_signal_job(signal == SIGTSTP ? SIGSTOP : SIGCONT);
        loop_pause_clock(signal == SIGTSTP);
    } else if (signal == SIGWINCH) {
        children_signal_job(signal);
    } else {
        children_signal_ranks(signal); /* sent to the group, it would kill DataLoader workers */
    }
}

/* The front or the warden was killed: the user wants it all gone, now. */
static void on_orphaned(void *unused)
{
    (void)unused;
    scratch_remove();
    warden_sweep(self.config->env);
    outlet_flush(0.1);
    _exit(EXIT_SIGNAL_BASE + SIGKILL);
}

static void on_command(void *unused)
{
    unsigned char signal;
    ssize_t length;
    while ((length = read(self.commands, &signal, 1)) == 1)
        obey(signal);
    if (length == 0)
        on_orphaned(unused);
}

/* A scheduler or pkill signals the front as well, so what comes here directly is not passed on,
 * and is no second Ctrl-C. */
static void on_signal(void *unused)
{
    (void)unused;
    pid_t sender;
    for (int signal; (signal = signals_read(self.signals, &sender));) {
        if (signal == SIGCHLD)
            children_reap(sender); /* of several deaths, the kernel keeps the first one's pid */
        else if (supervisor_stops_on(self.config, signal) && !self.stop.first)
            request_stop(signal);
    }
}

static int open_sources(struct error *err)
{
    sigset_t wanted = supervisor_signals(self.config);
    if (loop_open(err) < 0)
        return -1;
    if ((self.signals = signals_open(&wanted)) < 0 || !loop_watch(self.signals, on_signal, NULL) ||
        !loop_watch(self.commands, on_command, NULL) ||
        !loop_watch(self.lifeline, on_orphaned, NULL))
        return FAIL(err, EXIT_UNFIT, "cannot watch for signals: %s; see ulimit -n",
                    strerror(errno));
    return 0;
}

/* The job is gone by now, so waiting holds nothing up but the exit. */
static void flush_output(const struct config *config)
{
    bool only_copy =
        !config->output.log_dir &&
        memcmp(config->output.tee, (unsigned char[MAX_LOCAL_RANKS]){0}, MAX_LOCAL_RANKS) != 0;
    int requests = self.stop.count;
    for (int seconds = only_copy ? 30 : 5; seconds > 0 && self.stop.count == requests; seconds--) {
        if (outlet_flush(1))
            return;
        supervisor_wait(loop_now());
    }
    say_warning("the console is not being read, so the last of the output is left out of it");
    outlet_flush(0.1);
}

int supervisor_main(const struct config *config, supervised_work *work, int commands, int lifeline)
{
    warden_take_post("gl-supervisor");
    spawn_raise_file_limit();
    self.config = config;
    self.commands = commands;
    self.lifeline = lifeline;
    struct error err;
    if (open_sources(&err) < 0) {
        say_always("%s", err.text);
        return err.exit_code;
    }
    bool wired = tripwire_works();
    console_set_verbosity(config->verbosity);
    outlet_start();
    if (!wired)
        say_warning(
            "this kernel does not signal a process group when a pipe closes: if all three of "
            "gpulaunch's processes are killed at once, the ranks' children will outlive them");
    if (!sweep_adopts_orphans())
        say_warning("this kernel does not hand orphans to gpulaunch: a daemon, or the child of "
                    "a rank that succeeded, may outlive the job");
    int exit_code = work(config);
    flush_output(config);
    return exit_code;
}

void supervisor_wait(double deadline)
{
    loop_turn(deadline);
    escapees_scan();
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

void supervisor_sweep(double seconds)
{
    double deadline = loop_now() + seconds;
    while (children_remain()) {
        children_kill();
        if (loop_now() >= deadline) {
            children_abandon();
            return;
        }
        supervisor_wait(loop_now() + 0.01); /* an adoption comes with no signal */
    }
}
