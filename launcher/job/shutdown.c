#include "launcher/job/shutdown.h"

#include "base/clock.h"

#include <signal.h>

#define QUIET_LINGER 0.5 /* multiprocessing's resource tracker leaves by itself within this */
#define QUIET_WAIT 1
#define NOTICE_EVERY 30
#define MOMENT 1
#define MOMENT_ON_A_BUSY_MACHINE 5
#define STRAY_GRACE 2 /* after SIGTERM, for a dead rank's children that write nothing */
#define IDLE_AFTER 2
#define LEAST_KILL_WAIT 5
#define MOST_KILL_WAIT 60

static bool nobody_is_left(const struct observation *seen)
{
    return !seen->ranks && !seen->heirs && !seen->strays && !seen->elsewhere;
}

static unsigned start_killing(struct lifecycle *life, const struct observation *seen)
{
    life->phase = seen->anything ? PHASE_KILLING : PHASE_DONE;
    /* The driver can take many seconds to free a large process's memory. */
    life->deadline = seen->now + later(LEAST_KILL_WAIT, earlier(life->grace, MOST_KILL_WAIT));
    return seen->anything ? ACTION_KILL : 0;
}

/* Puts the deadline off, and gives whether that is news. */
static unsigned wait_for_writer(struct lifecycle *life, const struct observation *seen)
{
    life->deadline = later(life->deadline, earlier(seen->now + 1, life->latest));
    bool news = !life->told_of_writing && life->latest > seen->now;
    life->told_of_writing = true;
    return news ? ACTION_SAY_WRITING : 0;
}

/* A dead rank's children may be passing on its last words, or finishing its checkpoint. */
static unsigned stop_strays(struct lifecycle *life, const struct observation *seen)
{
    double moment = MOMENT;
    if (seen->writing || seen->runnable)
        moment = seen->writing ? life->grace : MOMENT_ON_A_BUSY_MACHINE;
    life->strays_told |= life->ending != ENDING_FAILURE || life->adopted || seen->signal ||
                         seen->now >= life->began + earlier(moment, life->grace / 2);
    return life->strays_told ? ACTION_STOP_STRAYS : ACTION_STOP_HEIRS;
}

static unsigned start_stopping(struct lifecycle *life, const struct observation *seen,
                               enum ending ending)
{
    life->ending = ending;
    if (nobody_is_left(seen))
        return start_killing(life, seen);
    life->phase = PHASE_STOPPING;
    life->signal = ending == ENDING_SIGNAL ? seen->signal : SIGTERM;
    life->began = seen->now;
    life->deadline = seen->now + life->grace;
    life->latest = ending == ENDING_SUCCESS ? life->deadline : seen->now + life->longest_grace;
    life->told_of_writing = false;
    life->next_notice = seen->now + QUIET_WAIT;
    life->ctrl_cs = seen->ctrl_cs;
    return ACTION_STOP_RANKS | stop_strays(life, seen);
}

static unsigned while_lingering(struct lifecycle *life, const struct observation *seen)
{
    if (!seen->strays)
        return start_killing(life, seen);
    if (seen->signal)
        return start_stopping(life, seen, ENDING_SIGNAL);
    if (life->adopted && seen->failed)
        return start_stopping(life, seen, ENDING_FAILURE);
    unsigned actions = 0;
    if (life->adopted && seen->training) {
        life->deadline = seen->now + later(life->linger, QUIET_LINGER);
        life->latest = seen->now + life->longest_linger;
    } else if (seen->writing) {
        actions |= wait_for_writer(life, seen);
    } else if (life->adopted && seen->computing) { /* a trainer may load its data first */
        life->deadline = later(life->deadline, earlier(seen->now + life->linger, life->latest));
    }
    if (seen->now >= life->deadline)
        return ACTION_SAY_LINGER_OVER | start_stopping(life, seen, ENDING_SUCCESS);
    if (seen->writing || seen->computing)
        life->busy_at = seen->now;
    if (!life->adopted && seen->now >= life->busy_at + IDLE_AFTER)
        actions |= ACTION_KILL_GPU_HOLDERS;
    if (seen->now < life->next_notice)
        return actions;
    life->next_notice = INFINITY;
    return actions | ACTION_SAY_LINGERING;
}

static unsigned while_running(struct lifecycle *life, const struct observation *seen)
{
    /* The signal first: a scheduler sends it to the ranks too, and their deaths are no failure. */
    if (seen->signal)
        return start_stopping(life, seen, ENDING_SIGNAL);
    if (seen->failed)
        return start_stopping(life, seen, ENDING_FAILURE);
    if (seen->ranks || seen->elsewhere)
        return 0;
    life->phase = PHASE_LINGERING;
    life->adopted = life->adopts;
    life->busy_at = seen->now;
    life->deadline = seen->now + life->linger;
    life->latest = seen->now + life->longest_linger;
    life->next_notice = seen->now + QUIET_LINGER;
    return while_lingering(life, seen);
}

static unsigned while_stopping(struct lifecycle *life, const struct observation *seen)
{
    if (nobody_is_left(seen))
        return start_killing(life, seen);
    unsigned actions = stop_strays(life, seen);
    bool only_strays = !seen->ranks && !seen->heirs && !seen->elsewhere &&
                       life->ending != ENDING_SUCCESS && !life->adopted;
    if (only_strays && life->strays_told)
        life->deadline = earlier(life->deadline, seen->now + STRAY_GRACE);
    if (seen->writing && life->deadline < seen->now + 1)
        actions |= wait_for_writer(life, seen);
    if (seen->now >= life->deadline || seen->ctrl_cs >= 2)
        return ACTION_SAY_KILLING | start_killing(life, seen);
    if (seen->signal == SIGTERM && life->signal != SIGTERM) {
        life->signal = SIGTERM; /* the ranks may be ignoring the first one */
        actions |= ACTION_STOP_RANKS;
    }
    if ((seen->now >= life->next_notice && (life->strays_told || !only_strays)) ||
        seen->ctrl_cs > life->ctrl_cs) {
        life->next_notice = seen->now + NOTICE_EVERY;
        life->ctrl_cs = seen->ctrl_cs;
        actions |= ACTION_SAY_WAITING;
    }
    return actions;
}

static unsigned while_killing(struct lifecycle *life, const struct observation *seen)
{
    if (seen->anything && seen->now < life->deadline)
        return ACTION_KILL;
    life->phase = PHASE_DONE;
    return seen->anything ? ACTION_KILL | ACTION_ABANDON : 0;
}

unsigned lifecycle_step(struct lifecycle *life, const struct observation *seen)
{
    switch (life->phase) {
    case PHASE_RUNNING:
        return while_running(life, seen);
    case PHASE_LINGERING:
        return while_lingering(life, seen);
    case PHASE_STOPPING:
        return while_stopping(life, seen);
    case PHASE_KILLING:
        return while_killing(life, seen);
    case PHASE_DONE:
        break;
    }
    return 0;
}

double lifecycle_wake(const struct lifecycle *life, double now)
{
    if (life->phase == PHASE_RUNNING)
        return INFINITY;
    /* An adoption comes with no signal, so the later phases poll. */
    return earlier(life->deadline, now + (life->phase == PHASE_KILLING ? 0.01 : 0.1));
}
