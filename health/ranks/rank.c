#include "health/ranks/rank.h"

#define LONGEST_TEXT 5000 /* in bytes; the hook sends about 1,000 characters at most */

/* clang-format off */
#define ROW(key, member) {FIELD_AT(key, rank, member), .type = _Generic(((struct rank *)0)->member, \
    bool: FIELD_BOOL, int: FIELD_INT, unsigned: FIELD_INT, int64_t: FIELD_INT64, \
    double: FIELD_DOUBLE, char *: FIELD_STRING, json_t *: FIELD_KEPT_JSON)}
/* clang-format on */
#define OWN(member) ROW(#member, member)
#define HOOK(member) ROW(#member, hook.member)

const struct field rank_moment_fields[] = {HOOK(beating),
                                           HOOK(counters),
                                           HOOK(stack),
                                           HOOK(handling),
                                           HOOK(runs_python),
                                           ROW("steps", hook.work.steps),
                                           ROW("silent", sample.silent),
                                           ROW("busy", load.busy),
                                           ROW("idle", load.idle),
                                           ROW("computes", load.computes),
                                           ROW("sleeps", load.sleeps),
                                           {0}};

/* The hook's messages carry these as they are. Each stays until a message has another value. */
static const struct field noted_fields[] = {HOOK(threads),
                                            HOOK(awaits),
                                            HOOK(awaited_stack),
                                            HOOK(failure),
                                            HOOK(handling),
                                            HOOK(propagating),
                                            HOOK(crash),
                                            HOOK(usage_error),
                                            HOOK(local_rank_option),
                                            HOOK(async_barrier),
                                            HOOK(debugging),
                                            ROW("debugger", hook.has_debugger),
                                            HOOK(visible),
                                            {0}};

/* A rank in a node's report is one flat object. */
static const struct field fields[] = {FIELDS_OF(rank_moment_fields),
                                      FIELDS_OF(noted_fields),
                                      ROW("rank", number),
                                      OWN(is_child),
                                      FIELD_AS(rank, name, FIELD_OR_EMPTY),
                                      FIELD_AS(rank, host, FIELD_OR_EMPTY),
                                      ROW("gpu", gpu_index),
                                      ROW("running", process.running),
                                      ROW("status", process.status),
                                      ROW("ended_at", process.ended_at),
                                      OWN(stopped),
                                      OWN(status_unknown),
                                      ROW("has_hook", hook.works),
                                      ROW("joined_as", hook.group.rank),
                                      ROW("world_size", hook.group.world_size),
                                      ROW("port", hook.group.port),
                                      HOOK(phase),
                                      HOOK(forming),
                                      HOOK(last_counters),
                                      HOOK(launched_at),
                                      HOOK(answered),
                                      HOOK(exception),
                                      HOOK(provisional),
                                      HOOK(failed_at),
                                      HOOK(left_at),
                                      HOOK(destroyed),
                                      HOOK(exit_code),
                                      OWN(touched),
                                      OWN(moved_at),
                                      ROW("suspended", sample.suspended),
                                      ROW("outside_stack", sample.outside_stack),
                                      ROW("process", sample.process),
                                      ROW("reads_keyboard", load.reads_keyboard),
                                      OWN(overdue),
                                      OWN(timeout),
                                      OWN(nccl_error),
                                      OWN(aborted_by),
                                      OWN(aborted_at),
                                      OWN(remembered),
                                      OWN(remembered_at),
                                      OWN(recorded),
                                      OWN(output),
                                      FIELD_AS(rank, advice, FIELD_OR_EMPTY),
                                      OWN(exec_failure),
                                      {0}};

void rank_init(struct rank *rank, int number)
{
    *rank =
        (struct rank){.number = number,
                      .gpu_index = -1,
                      .process.running = true,
                      .hook = {.group = {-1, -1, -1, false}, .collectives = -1, .exit_code = -1}};
}

/* A time of 0 means never. */
static void shift_time(double *time, double shift)
{
    if (*time > 0)
        *time += shift;
}

json_t *rank_to_json(struct rank rank, double job_shift, double shift)
{
    shift_time(&rank.process.ended_at, shift);
    shift_time(&rank.hook.failed_at, shift);
    shift_time(&rank.hook.left_at, shift);
    shift_time(&rank.moved_at, job_shift);
    shift_time(&rank.hook.launched_at, job_shift);
    shift_time(&rank.aborted_at, job_shift);
    shift_time(&rank.remembered_at, job_shift);
    if (!rank_has_died(&rank) || !has_text(rank.output))
        rank.output = NULL;
    return fields_write(&rank, fields);
}

struct rank rank_from_json(const json_t *record)
{
    struct rank rank = {0};
    fields_read(&rank, fields, record);
    /* The record comes from another node, and reports use these two as numbers and indices. */
    if (rank.number < 0 || rank.number == INT_MAX)
        rank.number = 0;
    if (rank.aborted_by > SECONDARY_TIMEOUT)
        rank.aborted_by = SECONDARY_NONE;
    if (rank.nccl_error > SECONDARY_TIMEOUT)
        rank.nccl_error = SECONDARY_NONE;
    return rank;
}

void rank_keep(json_t **kept, json_t *value)
{
    json_incref(value);
    json_decref(*kept);
    *kept = value;
}

static void note_fields(struct rank *rank, const json_t *message)
{
    for (const struct field *field = noted_fields; field->name; field++) {
        const json_t *value = json_object_get(message, field->name);
        if (value && json_string_length(value) <= LONGEST_TEXT)
            fields_read(rank, (struct field[]){*field, {0}}, json_is_false(value) ? NULL : message);
    }
}

void rank_free(struct rank *rank)
{
    fields_free(rank, fields);
    json_decref(rank->hook.place);
}

void rank_set_awaited(struct rank *rank, const char *name, json_t *stack)
{
    set_text(&rank->hook.awaits, name);
    rank_keep(&rank->hook.awaited_stack, stack);
}

void rank_forget_answer(struct rank *rank)
{
    rank->hook.answered = false;
    rank_set_awaited(rank, NULL, NULL);
}

/* A loop that polls is now and then seen at another line, so one such stack does not count. */
static void note_place(struct rank_hook *hook, json_t *stack, double now)
{
    bool elsewhere = !json_equal(stack, hook->place);
    if (elsewhere && (hook->left_place || !hook->place)) {
        rank_keep(&hook->place, stack);
        hook->arrived_at = now;
        elsewhere = false;
    }
    hook->left_place = elsewhere;
}

static void note_stack(struct rank_hook *hook, const json_t *message, double now)
{
    json_t *stack = json_object_get(message, "stack");
    if (stack || !hook->answered || now > hook->answered_at + ANSWER_KEPT)
        rank_keep(&hook->stack, stack);
    if (stack)
        note_place(hook, stack, now);
    if (stack || field_bool(message, "answer")) {
        hook->answered = true;
        hook->answered_at = now;
    }
}

/* `before` is its work as of the last message. */
static void note_beat(struct rank *rank, const json_t *message, struct work before, double now)
{
    struct rank_hook *hook = &rank->hook;
    json_t *beat = json_object_get(message, "beat");
    json_int_t collectives = field_int(beat, "collectives");
    bool has_worked = hook->work.steps > before.steps || hook->work.batches > before.batches;
    if (hook->work.steps > 0 && before.steps == 0) { /* the pauses so far were its set-up */
        memset(hook->gaps, 0, sizeof hook->gaps);
        hook->gap_count = 0;
    } else if (hook->collectives > 0 && (has_worked || collectives > hook->collectives)) {
        hook->gaps[hook->gap_count++ % GAPS_KEPT] = now - rank->moved_at;
    }
    if (has_worked)
        rank->moved_at = now;
    if (collectives != hook->collectives) {
        const json_t *blocking = json_object_get(beat, "blocking");
        hook->launched_blocking =
            blocking && !json_equal(blocking, json_object_get(hook->counters, "blocking"));
        hook->launched_at = rank->moved_at = now;
        hook->launches++;
    }
    hook->collectives = collectives;
    rank_keep(&hook->counters, beat);

    hook->runs_python = field_bool(message, "runs_python");
    if (hook->runs_python)
        hook->ran_python_at = now;
    hook->beating = json_is_object(beat);
    hook->uses_torch |= hook->beating; /* not if the hook only says that it has failed */
    rank->sample.silent = false;
    json_t *forming = json_object_get(message, "forming");
    if (!json_equal(forming, hook->forming))
        hook->forming_since = now;
    rank_keep(&hook->forming, forming);
    note_stack(hook, message, now);
}

static void note_group(struct rank *rank, const json_t *group, double now)
{
    struct rank_hook *hook = &rank->hook;
    hook->group =
        (struct group_arguments){(int)field_int(group, "rank"), (int)field_int(group, "world_size"),
                                 (int)field_int(group, "port"),
                                 is_one_of(field_text(group, "host"), "127.* localhost [::1]")};
    hook->ever_formed_group = hook->formed_group = true;
    hook->phase = RANK_JOINING;
    rank->moved_at = hook->launched_at = now;
}

void rank_forget_end(struct rank *rank)
{
    struct rank_hook *hook = &rank->hook;
    rank_keep(&hook->exception, NULL);
    rank_keep(&hook->handling, NULL);
    rank_keep(&hook->crash, NULL);
    rank_keep(&hook->last_counters, NULL);
    free_at(&hook->usage_error);
    hook->failed_at = hook->left_at = 0;
    hook->destroyed = hook->propagating = false;
    hook->exit_code = -1;
    if (rank_is_leaving(rank))
        hook->phase = RANK_IN_SCRIPT;
}

static void note_end(struct rank_hook *hook, const json_t *message)
{
    double when = field_number(message, "time");
    if (when <= 0 || when > clock_now())
        when = clock_now();
    json_t *exception = json_object_get(message, "exception");
    if (json_is_object(exception)) {
        if (!json_equal(json_object_get(exception, "text"),
                        json_object_get(hook->exception, "text")))
            hook->failed_at = when;
        rank_keep(&hook->exception, exception);
        hook->provisional = field_bool(message, "provisional");
    }
    if (field_int(message, "last_exit") > 0)
        hook->last_exit = (int)(field_int(message, "last_exit") & 255);
    json_t *counters = json_object_get(message, "counters");
    if (json_object_size(counters))
        rank_keep(&hook->last_counters, counters);
    bool has_left = field_bool(message, "left");
    if (hook->left_at == 0 && (has_left || field_bool(message, "exiting")))
        hook->left_at = when;
    if (field_int(message, "exit_code") >= 0)
        hook->exit_code = (int)(field_int(message, "exit_code") & 255);
    else if (has_left)
        hook->destroyed = !hook->exception;
}

static void note_phase(struct rank *rank, const json_t *message, double now)
{
    struct rank_hook *hook = &rank->hook;
    bool has_given_up = json_object_get(message, "beat") && !hook->beating;
    bool stops_joining = field_bool(message, "joined") || hook->left_at > 0 || has_given_up;
    if (hook->phase == RANK_JOINING && stops_joining)
        hook->phase = RANK_IN_SCRIPT;
    bool exits = field_bool(message, "exiting");
    if (!rank_is_leaving(rank) && (exits || field_bool(message, "leaving"))) {
        hook->phase = RANK_LEAVING;
        hook->arrived_at = now;
        if (hook->formed_group)
            rank->moved_at = now;
    }
    if (exits)
        hook->phase = RANK_EXITING;
    if (hook->phase == RANK_EXITING)
        hook->beating = false;
}

void rank_note_python(struct rank *rank, pid_t pid)
{
    rank->hook.python = pid;
    rank->hook.works = !rank->hook.failure;
}

bool rank_note(struct rank *rank, const json_t *message, pid_t sender, double now)
{
    struct rank_hook *hook = &rank->hook;
    const json_t *group = json_object_get(message, "group");
    if (sender != hook->reporter) {
        /* A shell wrapper may run several Pythons. While one sends heartbeats, another replaces it
         * only by forming the rank's process group. */
        if (hook->beating && (!group || rank_has_group(rank)))
            return false;
        rank_forget_end(rank);
        hook->reporter = sender;
        hook->phase = RANK_IN_SCRIPT;
        hook->formed_group = false;
        hook->arrived_at = now;
    }
    rank->heard_at = now;
    hook->disconnected_at = 0;
    if (group) {
        rank_forget_end(rank);
        note_group(rank, group, now);
    }
    note_fields(rank, message);
    struct work before = hook->work;
    work_read(&hook->work, message, sender);
    if (json_object_get(message, "beat"))
        note_beat(rank, message, before, now);
    note_end(hook, message);
    note_phase(rank, message, now);
    rank_note_python(rank, sender);

    const json_t *prompt = json_object_get(message, "prompt");
    hook->has_prompted |= prompt != NULL;
    hook->has_keyboard |= field_bool(prompt, "keyboard");
    if (field_bool(message, "cuda"))
        hook->uses_torch = hook->uses_cuda = true;
    hook->longer_timeout =
        fmax(hook->longer_timeout, fmin(field_number(message, "longer_timeout"), 1e9));
    return true;
}

void rank_disconnect(struct rank *rank)
{
    struct rank_hook *hook = &rank->hook;
    rank->touched = hook->beating = hook->debugging = hook->has_debugger = false;
    hook->disconnected_at = clock_now();
}

void rank_touch(struct rank *rank, double now)
{
    rank->touched = true;
    rank->heard_at = rank->moved_at = now;
}

void rank_note_move(struct rank *rank, double when)
{
    rank->moved_at = fmax(rank->moved_at, when);
}

void rank_doubt_exception(struct rank *rank)
{
    rank->hook.provisional = true;
}

void rank_settle(struct rank *rank)
{
    struct rank_hook *hook = &rank->hook;
    /* faulthandler reads the stacks of threads that still run, and can itself crash there. */
    if (hook->crash && rank_signal(rank) == SIGSEGV)
        rank->process.status = (int)field_int(hook->crash, "signal");
    /* An exception that it may have handled does not explain a later signal. But NCCL's watchdog
     * may abort it in the very `finally` that the exception has led to. */
    bool by_watchdog = rank_signal(rank) == SIGABRT && !field_bool(hook->crash, "in_main");
    bool was_killed = rank_signal(rank) && !rank->stopped && !rank->status_unknown;
    bool came_later = rank->process.ended_at > hook->failed_at + 1;
    bool survived_it = was_killed && came_later && !by_watchdog;
    if (hook->provisional && survived_it) {
        rank_keep(&hook->exception, NULL);
        hook->failed_at = 0;
    }
}

void rank_raise(struct rank *rank, json_t *exception, double when)
{
    struct rank_hook *hook = &rank->hook;
    if (!hook->exception)
        hook->failed_at = when;
    rank_keep(&hook->exception, exception);
    hook->provisional = false;
}

pid_t rank_pid(const struct rank *rank)
{
    if (rank->hook.reporter && rank->hook.disconnected_at == 0)
        return rank->hook.reporter;
    return rank->parent->process.pid;
}

int rank_signal(const struct rank *rank)
{
    return WIFSIGNALED(rank->process.status) ? WTERMSIG(rank->process.status) : 0;
}

bool rank_has_died(const struct rank *rank)
{
    return rank->process.status && !rank->stopped;
}

bool rank_has_finished(const struct rank *rank)
{
    return !rank->process.running && !rank->stopped && !rank->process.status;
}

bool rank_has_failed(const struct rank *rank)
{
    if (rank_has_finished(rank))
        return false;
    return rank_has_died(rank) || rank_raised(rank) || rank->hook.exit_code > 0;
}

bool rank_has_left(const struct rank *rank)
{
    return (rank->hook.left_at > 0 || rank_has_finished(rank)) && !rank_has_failed(rank);
}

const struct rank *rank_first_failed(struct rank_list ranks)
{
    const struct rank *first = NULL;
    FOR_RANKS (rank, ranks)
        if (rank_has_died(rank) && (!first || rank->process.ended_at < first->process.ended_at))
            first = rank;
    FOR_RANKS (rank, ranks)
        if (!first && rank->overdue)
            first = rank;
    return first;
}

bool rank_is_leaving(const struct rank *rank)
{
    return rank->hook.phase >= RANK_LEAVING;
}

bool rank_has_group(const struct rank *rank)
{
    return rank->hook.phase == RANK_JOINING ||
           (rank->hook.beating && json_object_size(rank->hook.counters));
}

bool rank_trains(const struct rank *rank)
{
    return rank->hook.formed_group || rank->hook.work.steps > 0;
}

int rank_forming_call(const struct rank *rank)
{
    const json_t *forming = rank->hook.forming;
    if (!rank->process.running || !rank->hook.beating || !json_object_get(forming, "group"))
        return 0;
    return (int)MAX(0, MIN(INT_MAX, field_int(forming, "call")));
}

json_t *rank_counters(const struct rank *rank, const char *kind)
{
    return json_object_get(rank->hook.counters, kind);
}

json_int_t rank_queued(const struct rank *rank)
{
    json_t *groups = rank_counters(rank, "nccl");
    double sum = 0;
    const char *key;
    json_t *value;
    json_object_foreach (groups, key, value)
        sum += fmax(0, json_number_value(value));
    return json_object_size(groups) ? (json_int_t)fmin(sum, 1e18) : -1;
}

/* Almost any line can wait for the GPU. A query of the stream would call CUDA inside the user's
 * rank, and NVML's load is too coarse. So a wait is known by a thread that spins and runs no
 * Python, which the hook learns from a pending call of the interpreter. */
bool rank_may_wait_for_gpu(const struct rank *rank)
{
    if (!rank_counters(rank, "nccl") || rank->hook.runs_python || rank_has_finished(rank))
        return false;
    return !(rank->load.sleeps || rank->sample.suspended) || stack_in_synchronize(rank->hook.stack);
}

bool rank_spins(const struct rank *rank)
{
    return rank->load.computes && rank_may_wait_for_gpu(rank);
}

bool rank_raised(const struct rank *rank)
{
    return rank->hook.exception && (!rank->hook.provisional || rank_has_died(rank));
}

bool rank_hides_error(const struct rank *rank)
{
    const json_t *error = rank->hook.handling;
    bool is_own = error && !rank->aborted_by && !exception_secondary_error(error);
    return rank->process.running && rank->hook.propagating && is_own;
}

bool rank_failed_in_call(const struct rank *rank)
{
    return exception_secondary_error(rank->hook.exception) && !rank->aborted_by;
}

const json_t *rank_exception(const struct rank *rank)
{
    const json_t *origin = json_object_get(rank->hook.exception, "origin");
    enum secondary_error last = exception_secondary_error(rank->hook.exception);
    if (origin && last && last != SECONDARY_RERAISED)
        return origin;
    return rank->hook.exception;
}

const struct known_error *rank_printed_error(const struct rank *rank)
{
    return rank->output ? known_error_find(last_lines(rank->output, 60)) : NULL;
}

enum secondary_error exception_secondary_error(const json_t *exception)
{
    if (field_bool(exception, "after_abort")) /* set by health/ranks/timeouts.c */
        return SECONDARY_CLOSED;
    if (field_int(exception, "rank") >= 0) /* it was raised again for that rank */
        return SECONDARY_RERAISED;
    /* A download that times out may use the same words, but not torch's types. */
    const char *type = field_text(exception, "type");
    if (!is_one_of(type, "RuntimeError Dist*"))
        return SECONDARY_NONE;
    AUTO_FREE char *words = xformat("%s: %s", type, field_text(exception, "text"));
    return known_error_secondary(words);
}

enum secondary_error rank_secondary_error(const struct rank *rank)
{
    const json_t *exception = rank->hook.exception;
    if (exception) {
        const json_t *origin = json_object_get(exception, "origin");
        enum secondary_error error = exception_secondary_error(exception);
        if (origin && error != SECONDARY_RERAISED)
            error = exception_secondary_error(origin);
        if (error == SECONDARY_CLOSED && rank->aborted_by == SECONDARY_TIMEOUT)
            return SECONDARY_TIMEOUT;
        return error;
    }
    int signal = rank_signal(rank);
    if (rank->aborted_by && rank_has_failed(rank) && signal != SIGKILL)
        return rank->aborted_by;
    if (!rank_has_died(rank) || (signal && signal != SIGABRT))
        return SECONDARY_NONE;
    const struct known_error *printed = rank_printed_error(rank);
    if (printed)
        return printed->secondary;
    /* We may not have the message. gloo aborts from its own thread when a peer sends too much. */
    const json_t *crash = rank->hook.crash;
    bool by_gloo = signal && !field_bool(crash, "in_main") && rank_queued(rank) < 0;
    if (by_gloo && stack_collective(json_object_get(crash, "stack")))
        return SECONDARY_MISMATCH;
    return SECONDARY_NONE;
}
