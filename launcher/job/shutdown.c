#include "launcher/job/shutdown.h"

#include "base/common.h"

/* Seconds. The limits that users can set are in struct shutdown. */
#define QUIET_LINGER 0.5 /* no message yet: multiprocessing's resource tracker exits by then */
#define QUIET_WAIT 1     /* the same after a stop signal */
#define NOTICE_EVERY 30
#define LONGEST_SPARING 5 /* for a failed rank's children to begin a save */
#define EXTENSION 1       /* of a deadline, again and again while the job writes */
/* The driver can take many seconds to free a large process's memory after SIGKILL. */
#define LEAST_KILL_WAIT 5
#define MOST_KILL_WAIT 60
/* No event tells us when we adopt an orphan or a save is done, so the later phases use a timer. */
#define STEP_EVERY 0.1
#define KILL_EVERY 0.01

static bool nobody_is_left(const struct observation *seen)
{
    return !seen->ranks && !seen->orphans && !seen->elsewhere;
}

static unsigned start_killing(struct shutdown *shutdown, const struct observation *seen)
{
    if (!seen->anything) {
        shutdown->phase = PHASE_DONE;
        return 0;
    }
    shutdown->phase = PHASE_KILLING;
    shutdown->deadline = seen->now + fmax(LEAST_KILL_WAIT, fmin(shutdown->grace, MOST_KILL_WAIT));
    return ACTION_KILL;
}

static void extend_deadline(struct shutdown *shutdown, double until)
{
    shutdown->deadline = fmax(shutdown->deadline, fmin(until, shutdown->latest));
}

/* The first time, it also asks for a message to the user. */
static unsigned wait_for_writer(struct shutdown *shutdown, const struct observation *seen)
{
    extend_deadline(shutdown, seen->now + EXTENSION);
    bool is_new = !shutdown->said_writing && shutdown->latest > seen->now;
    shutdown->said_writing = true;
    return is_new ? ACTION_SAY_WRITING : 0;
}

static unsigned start_stopping(struct shutdown *shutdown, const struct observation *seen,
                               enum ending ending)
{
    shutdown->ending = ending;
    if (nobody_is_left(seen))
        return start_killing(shutdown, seen);
    shutdown->phase = PHASE_STOPPING;
    shutdown->signal = ending == ENDING_SIGNAL ? seen->signal : SIGTERM;
    shutdown->deadline = seen->now + shutdown->grace;
    shutdown->latest =
        ending == ENDING_SUCCESS ? shutdown->deadline : seen->now + shutdown->longest_grace;
    shutdown->said_writing = false;
    shutdown->next_notice = seen->now + QUIET_WAIT;
    shutdown->ctrl_cs = seen->ctrl_cs;
    /* After a success, the time to save is over by now. */
    shutdown->waits_for_saves = ending != ENDING_SUCCESS && !seen->ctrl_cs;
    shutdown->spares_orphans = ending == ENDING_FAILURE && !shutdown->adopted;
    shutdown->spares_until = seen->now + fmin(LONGEST_SPARING, shutdown->grace / 2);
    return ACTION_BEGIN_STOP | ACTION_SIGNAL;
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
        extend_deadline(shutdown, seen->now + shutdown->linger);
    }
    if (seen->now >= shutdown->deadline)
        return ACTION_SAY_LINGER_OVER | start_stopping(shutdown, seen, ENDING_SUCCESS);
    if (seen->now < shutdown->next_notice)
        return actions;
    shutdown->next_notice = INFINITY;
    return actions | ACTION_SAY_LINGERING;
}

static unsigned while_stopping(struct shutdown *shutdown, const struct observation *seen)
{
    if (nobody_is_left(seen))
        return start_killing(shutdown, seen);
    unsigned actions = ACTION_SIGNAL;
    shutdown->waits_for_saves &= !seen->ctrl_cs;
    shutdown->spares_orphans &= !seen->signal && seen->now < shutdown->spares_until;
    if (seen->saving) { /* a process that is saving gets its whole time after its signal */
        shutdown->deadline = fmin(seen->now + shutdown->grace, shutdown->latest);
        shutdown->next_notice = seen->now + QUIET_WAIT;
    } else if (seen->writing && shutdown->deadline < seen->now + EXTENSION) {
        actions |= wait_for_writer(shutdown, seen);
    }
    shutdown->is_out_of_time = seen->now >= shutdown->deadline && seen->ctrl_cs < 2;
    if (shutdown->is_out_of_time || seen->ctrl_cs >= 2)
        return ACTION_SAY_KILLING | start_killing(shutdown, seen);
    if (seen->signal == SIGTERM)
        shutdown->signal = SIGTERM; /* the ranks may be ignoring the first one */
    bool has_new_ctrl_c = seen->ctrl_cs > shutdown->ctrl_cs;
    if (seen->now >= shutdown->next_notice || (has_new_ctrl_c && !seen->saving)) {
        shutdown->next_notice = seen->now + NOTICE_EVERY;
        shutdown->ctrl_cs = seen->ctrl_cs;
        actions |= ACTION_SAY_WAITING;
    }
    return actions;
}

unsigned shutdown_step(struct shutdown *shutdown, const struct observation *seen)
{
    if (shutdown->phase == PHASE_RUNNING) {
        /* The signal first: a scheduler sends it to the ranks too, so their deaths are no errors.
         */
        if (seen->signal || seen->failed)
            return start_stopping(shutdown, seen, seen->signal ? ENDING_SIGNAL : ENDING_FAILURE);
        if (seen->ranks || seen->elsewhere)
            return 0;
        shutdown->phase = PHASE_LINGERING;
        shutdown->adopted = shutdown->adopts;
        shutdown->deadline = seen->now + shutdown->linger;
        shutdown->latest = seen->now + shutdown->longest_linger;
        shutdown->next_notice = seen->now + QUIET_LINGER;
    }
    if (shutdown->phase == PHASE_LINGERING)
        return while_lingering(shutdown, seen);
    if (shutdown->phase == PHASE_STOPPING)
        return while_stopping(shutdown, seen);
    if (seen->anything && seen->now < shutdown->deadline)
        return ACTION_KILL;
    shutdown->phase = PHASE_DONE;
    return seen->anything ? ACTION_KILL | ACTION_ABANDON : 0;
}

double shutdown_wake(const struct shutdown *shutdown, double now)
{
    if (shutdown->phase == PHASE_RUNNING)
        return INFINITY;
    return fmin(shutdown->deadline,
                now + (shutdown->phase == PHASE_KILLING ? KILL_EVERY : STEP_EVERY));
}
