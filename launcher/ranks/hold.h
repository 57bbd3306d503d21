/* Holds the ranks that import while the check runs.
 *
 * The hook of such a rank connects to our socket once the script's leading block has run, or when
 * an import reaches CUDA or init_process_group. It sends {"rank": LOCAL}, and waits for {"go":
 * true}. If the connection closes instead, the rank exits. */
#pragma once

#include "base/conn.h"
#include "launcher/ranks/ranks.h"

enum hold_state { HOLD_CLOSED, HOLD_HOLDS, HOLD_RELEASED, HOLD_REFUSED };

/* A zeroed one holds no rank. Its owner sets the first three members. */
struct hold {
    const struct ranks *ranks;
    void (*dismiss)(void *context); /* ends the ranks, and closes the hold */
    void *context;

    enum hold_state state;
    struct label address;
    struct conn_server server;
    double last_held_at; /* by loop_now */
    struct loop_timer next_look;
    bool has_seen_failure;
};

/* Fills in the plan's hold_address. Returns false without a hook. `hold` must stay in place. */
bool hold_open(struct hold *hold, struct plan *plan);
/* Call before the ranks start. Runs an empty script as a rank, and returns whether it was held. */
bool hold_works(struct hold *hold, const struct plan *plan);
/* Answers the ranks that wait, and those that come later. */
void hold_answer(struct hold *hold, enum hold_state state);
void hold_close(struct hold *hold);

/* These are for the check, and take NULL. */

bool hold_has_ranks(const struct hold *hold);
/* Whether a rank runs that is not held yet. */
bool hold_any_imports(const struct hold *hold);
/* Waits until no rank imports any more, for `seconds` at most. */
void hold_await_ranks(const struct hold *hold, double seconds);
/* Ends the ranks, so that they start again after the check. Returns whether there were any. */
bool hold_dismiss(struct hold *hold);
/* Returns "the check took 5.1 s, of which the job waited 1.2 s". */
struct label hold_describe_time(const struct hold *hold, double began);
