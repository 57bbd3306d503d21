#include "launcher/job/shutdown.h"

#include <math.h>
#include <signal.h>

#define QUIET_LINGER 0.5 /* multiprocessing's resource tracker exits within this time */
#define QUIET_WAIT 1
#define NOTICE_EVERY 30
#define ORPHAN_DELAY 1
#define ORPHAN_DELAY_IF_BUSY 5
#define ORPHAN_GRACE 2 /* after SIGTERM, for a dead rank's children that write nothing */
#define IDLE_AFTER 2
#define LEAST_KILL_WAIT 5
#define MOST_KILL_WAIT 60

static bool nobody_is_left(const struct observation *seen)
{
    return !seen->ranks && !seen->rank_descendants && !seen->orphans && !seen->elsewhere;
}

static unsigned start_killing(struct shutdown *shutdown, const struct observation *seen)
{
    shutdown->phase = seen->anything ? PHASE_KILLING : PHASE_DONE;
    /* The driver can take many seconds to free a large process's memory. */
    shutdown->deadline = seen->now + fmax(LEAST_KILL_WAIT, fmin(shutdown->grace, MOST_KILL_WAIT));
    return seen->anything ? ACTION_KILL : 0;
}

/* Extends the deadline. The first time, it also asks for a message to the user. */
static unsigned wait_for_writer(struct shutdown *shutdown, const struct observation *seen)
{
    shutdown->deadline = fmax(shutdown->deadline, fmin(seen->now + 1, shutdown->latest));
    bool is_new = !shutdown->said_writing && shutdown->latest > seen->now;
    shutdown->said_writing = true;
    return is_new ? ACTION_SAY_WRITING : 0;
}

/* A dead rank's children may be passing on its last output, or finishing its checkpoint. */
static unsigned stop_orphans(struct shutdown *shutdown, const struct observation *seen)
{
    double delay = ORPHAN_DELAY;
    if (seen->writing || seen->runnable)
        delay = seen->writing ? shutdown->grace : ORPHAN_DELAY_IF_BUSY;
    shutdown->orphans_signalled |= shutdown->ending != ENDING_FAILURE || shutdown->adopted ||
                                   seen->signal ||
                                   seen->now >= shutdown->began + fmin(delay, shutdown->grace / 2);
    return shutdown->orphans_signalled ? ACTION_STOP_ORPHANS : ACTION_STOP_DESCENDANTS;
}

static unsigned start_stopping(struct shutdown *shutdown, const struct observation *seen,
                               enum ending ending)
{
    shutdown->ending = ending;
    if (nobody_is_left(seen))
        return start_killing(shutdown, seen);
    shutdown->phase = PHASE_STOPPING;
    shutdown->signal = ending == ENDING_SIGNAL ? seen->signal : SIGTERM;
    shutdown->began = seen->now;
    shutdown->deadline = seen->now + shutdown->grace;
    shutdown->latest =
        ending == ENDING_SUCCESS ? shutdown->deadline : seen->now + shutdown->longest_grace;
    shutdown->said_writing = false;
    shutdown->next_notice = seen->now + QUIET_WAIT;
    shutdown->ctrl_cs = seen->ctrl_cs;
    return ACTION_STOP_RANKS | stop_orphans(shutdown, seen);
}

static unsigned while_lingering(struct shutdown *shutdown, const struct observation *seen)
{
    if (!seen->orphans)
        return start_killing(shutdown, seen);
    if (seen->signal)
        return start_stopping(shutdown, seen, ENDING_SIGNAL);
    if (shutdown->adopted && seen->failed)
        return start_stopping(shutdown, seen, ENDING_FAILURE);
    unsigned actions = 0;
    if (shutdown->adopted && seen->training) {
        shutdown->deadline = seen->now + fmax(shutdown->linger, QUIET_LINGER);
        shutdown->latest = seen->now + shutdown->longest_linger;
    } else if (seen->writing) {
        actions |= wait_for_writer(shutdown, seen);
    } else if (shutdown->adopted && seen->computing) { /* a trainer may load its data first */
        shutdown->deadline =
            fmax(shutdown->deadline, fmin(seen->now + shutdown->linger, shutdown->latest));
    }
    if (seen->now >= shutdown->deadline)
        return ACTION_SAY_LINGER_OVER | start_stopping(shutdown, seen, ENDING_SUCCESS);
    if (seen->writing || seen->computing)
        shutdown->busy_at = seen->now;
    if (!shutdown->adopted && seen->now >= shutdown->busy_at + IDLE_AFTER)
        actions |= ACTION_KILL_GPU_HOLDERS;
    if (seen->now < shutdown->next_notice)
        return actions;
    shutdown->next_notice = INFINITY;
    return actions | ACTION_SAY_LINGERING;
}

static unsigned while_running(struct shutdown *shutdown, const struct observation *seen)
{
    /* The signal first: a scheduler sends it to the ranks too, so their deaths are not errors. */
    if (seen->signal)
        return start_stopping(shutdown, seen, ENDING_SIGNAL);
    if (seen->failed)
        return start_stopping(shutdown, seen, ENDING_FAILURE);
    if (seen->ranks || seen->elsewhere)
        return 0;
    shutdown->phase = PHASE_LINGERING;
    shutdown->adopted = shutdown->adopts;
    shutdown->busy_at = seen->now;
    shutdown->deadline = seen->now + shutdown->linger;
    shutdown->latest = seen->now + shutdown->longest_linger;
    shutdown->next_notice = seen->now + QUIET_LINGER;
    return while_lingering(shutdown, seen);
}

static unsigned while_stopping(struct shutdown *shutdown, const struct observation *seen)
{
    if (nobody_is_left(seen))
        return start_killing(shutdown, seen);
    unsigned actions = stop_orphans(shutdown, seen);
    bool only_orphans = !seen->ranks && !seen->rank_descendants && !seen->elsewhere &&
                        shutdown->ending != ENDING_SUCCESS && !shutdown->adopted;
    if (only_orphans && shutdown->orphans_signalled)
        shutdown->deadline = fmin(shutdown->deadline, seen->now + ORPHAN_GRACE);
    if (seen->writing && shutdown->deadline < seen->now + 1)
        actions |= wait_for_writer(shutdown, seen);
    if (seen->now >= shutdown->deadline || seen->ctrl_cs >= 2)
        return ACTION_SAY_KILLING | start_killing(shutdown, seen);
    if (seen->signal == SIGTERM && shutdown->signal != SIGTERM) {
        shutdown->signal = SIGTERM; /* the ranks may be ignoring the first one */
        actions |= ACTION_STOP_RANKS;
    }
    if ((seen->now >= shutdown->next_notice && (shutdown->orphans_signalled || !only_orphans)) ||
        seen->ctrl_cs > shutdown->ctrl_cs) {
        shutdown->next_notice = seen->now + NOTICE_EVERY;
        shutdown->ctrl_cs = seen->ctrl_cs;
        actions |= ACTION_SAY_WAITING;
    }
    return actions;
}

static unsigned while_killing(struct shutdown *shutdown, const struct observation *seen)
{
    if (seen->anything && seen->now < shutdown->deadline)
        return ACTION_KILL;
    shutdown->phase = PHASE_DONE;
    return seen->anything ? ACTION_KILL | ACTION_ABANDON : 0;
}

unsigned shutdown_step(struct shutdown *shutdown, const struct observation *seen)
{
    switch (shutdown->phase) {
    case PHASE_RUNNING:
        return while_running(shutdown, seen);
    case PHASE_LINGERING:
        return while_lingering(shutdown, seen);
    case PHASE_STOPPING:
        return while_stopping(shutdown, seen);
    case PHASE_KILLING:
        return while_killing(shutdown, seen);
    case PHASE_DONE:
        break;
    }
    return 0;
}

double shutdown_wake(const struct shutdown *shutdown, double now)
{
    if (shutdown->phase == PHASE_RUNNING)
        return INFINITY;
    /* No signal tells us when we adopt an orphan, so the later phases poll. */
    return fmin(shutdown->deadline, now + (shutdown->phase == PHASE_KILLING ? 0.01 : 0.1));
}
