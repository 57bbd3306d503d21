#include "launcher/watch/node_report.h"

#include "base/blocking.h"
#include "base/file.h"
#include "base/host.h"
#include "health/machine_facts.h"
#include "launcher/config/options.h"
#include "rendezvous/wire.h"

#include <sys/statvfs.h>

/* The facts of health/advice_rules.h. */

/* "oom-kill" and "ram-use" if the OOM killer has run since `before`, or "no-oom-kill" if it has
 * not. Neither if the counter cannot be read. */
static void add_oom_facts(struct strv *facts, long long before)
{
    long long now = oom_count();
    if (now <= before) {
        fact_set_if(facts, "no-oom-kill", now >= 0);
        return;
    }
    struct host_memory memory = host_limits_memory();
    env_set(facts, "oom-kill",
            "the kernel's OOM killer killed a process %s during the job: host RAM ran out, not GPU "
            "memory",
            memory.oom_kills >= 0 ? "in this cgroup" : "on this machine");
    struct label peak = {""};
    if (memory.peak >= 0)
        peak = make_label(", and the peak was %s", show_size((uint64_t)memory.peak).text);
    env_set(facts, "ram-use", "%s %s%s", memory.is_cgroups ? "the limit is" : "the machine has",
            show_size((uint64_t)memory.limit).text, peak.text);
}

/* The exception that the hook reported, or that the rank's clean-up hides; or NULL. */
static const json_t *error_of(const struct rank *rank)
{
    return rank->hook.exception ? rank_exception(rank) : rank->hook.handling;
}

static char *error_text(const struct rank *rank)
{
    const json_t *error = error_of(rank);
    if (!error)
        return xstrdup(or_empty(rank->hook.usage_error));
    return xformat("%s: %s\n%s", field_text(error, "type"), field_text(error, "text"),
                   field_text(json_object_get(error, "origin"), "text"));
}

static void *describe_disk(const char *path, const void *args)
{
    (void)args;
    struct stat info;
    struct statvfs disk;
    bool is_folder = stat(path, &info) == 0 && S_ISDIR(info.st_mode);
    AUTO_FREE char *folder = is_folder ? xstrdup(path) : path_folder(path);
    if (statvfs(folder, &disk) < 0)
        return xformat("in %s", folder);
    if (disk.f_files > 0 && disk.f_favail == 0)
        return xformat("in %s, where no inode is free", folder);
    return xformat("in %s, where %s is free now", folder,
                   show_size((uint64_t)disk.f_bavail * disk.f_frsize).text);
}

static bool raised_in_init(const struct rank *rank)
{
    size_t i;
    const json_t *frame;
    json_array_foreach (json_object_get(rank_exception(rank), "frames"), i, frame)
        if (same_text(field_text(frame, "function"), "init_process_group"))
            return true;
    return false;
}

static void add_port_facts(struct strv *facts, const struct plan *plan, const struct rank *rank)
{
    struct port other = PORT_NONE;
    if (port_reserve(&other, 0, false, &(struct error){0}) == 0)
        env_set(facts, "free-port", "%d", other.number);
    port_release(&other);

    /* torch says "port: 29500" from 2.4 on, and "[::]:29500" or "0.0.0.0:29500" before. */
    static const char *const marks[] = {"port: ", "[::]:", "0.0.0.0:"};
    AUTO_FREE char *error = error_text(rank);
    AUTO_FREE char *message = xformat("%s%s", error, or_empty(rank->output));
    int number = 0;
    FOR_ARRAY (mark, marks, COUNT_OF(marks))
        for (const char *at = message; !number && (at = strstr(at, *mark)); at++)
            number = (uint16_t)strtoul(at + strlen(*mark), NULL, 10);
    if (!number && raised_in_init(rank))
        number = rank->hook.group.port;
    if (number <= 0)
        return;
    env_set(facts, "busy-port", "%d", number);
    fact_set_if(facts, "busy-port-is-jobs",
                !plan->config->exec && number == plan->membership.master_port);
    AUTO_TEXT struct text holder = {0};
    if (port_describe_user(&holder, number))
        env_set(facts, "port-holder", "%s", holder.data);
}

/* The options that advice may name, and what the script has done. */
static void add_job_facts(struct strv *facts, const struct plan *plan, const struct rank *rank)
{
    const struct config *config = plan->config;
    const struct rank_hook *hook = &rank->hook;
    fact_set_if(facts, "--virtual-local-rank", config->virtual_local_rank);
    fact_set_if(facts, "--detach", config->sharing.detach);
    fact_set_if(facts, "under-exec", config->exec);
    fact_set_if(facts, "has-hook", hook->works);
    fact_set_if(facts, "pdb-keyboard", hook->has_keyboard);
    fact_set_if(facts, "called-init", hook->ever_formed_group);
    FOR_EACH (word, config->command)
        fact_set_if(facts, "has-launcher-option", starts_with(*word, "--launcher"));
    const char *passed = config->local_rank_option;
    const char *taken = hook->local_rank_option;
    if (passed) {
        strv_add(facts, "--pass-local-rank");
        strv_addf(facts, "--pass-local-rank=%s", strchr(passed, '_') ? "underscore" : "dash");
    } else if (has_text(taken) && !config->exec) {
        env_set(facts, "scripts-option", "%s", taken);
        env_set(facts, "local-rank-fix", "--pass-local-rank%s",
                strchr(taken, '_') ? "=underscore" : "");
    }

    /* Under exec, or under another launcher, we do not know where the other ranks are. */
    const struct membership *job = &plan->membership;
    struct group_arguments given = hook->group;
    if (config->exec || rank->is_child || given.world_size > job->world_size)
        return;
    fact_set_if(facts, "one-host", !job->apart);
    fact_set_if(facts, "several-ranks", job->local_ranks > 1);
    if (!raised_in_init(rank))
        return;
    fact_set_if(facts, "scripts-loopback",
                given.on_loopback && job->apart && !interface_is_local(job->master_addr));
    if (given.port > 0 && given.port != job->master_port)
        env_set(facts, "scripts-port", "%d", given.port);
}

/* A library has a choice if there is a real interface besides the one that it uses. */
static void add_interface_facts(struct strv *facts)
{
    AUTO_STRV struct strv names = interface_list();
    const char *nccls =
        interface_nccl_choice(or_empty(env_get(facts->items, "NCCL_SOCKET_IFNAME")), &names);
    const char *gloos = env_get(facts->items, "GLOO_SOCKET_IFNAME");
    AUTO_TEXT struct text real = {0};
    FOR_EACH (name, names) {
        if (interface_is_virtual(*name))
            continue;
        text_item(&real, ", ", "%s", *name);
        fact_set_if(facts, "nccl-interface-choice", !same_text(nccls, *name));
        fact_set_if(facts, "gloo-interface-choice", !same_text(gloos, *name));
    }
    AUTO_FREE char *all = strv_join(&names, ", ");
    env_set(facts, "all-interfaces", "%s", all);
    env_set(facts, "real-interfaces", "%s", text_get(&real));
    if (nccls)
        env_set(facts, "nccl-interface", "%s", nccls);
    fact_set_if(facts, "no-nccl-interface", !nccls);
    fact_set_if(facts, "nccl-on-loopback", same_text(nccls, "lo"));
}

/* As they were read before the ranks started. */
static void add_gpu_facts(struct strv *facts, const struct allocation *allocation,
                          const struct rank *rank)
{
    size_t count = allocation->visible.count;
    if (count)
        env_set(facts, "gpu-count", "%zu", count);
    if (count && (size_t)allocation->ranks > count)
        env_set(facts, "too-few-gpus", "%d ranks but %zu GPU%s", allocation->ranks, count,
                plural(count));
    if (rank->hook.visible && !rank->is_child)
        env_set(facts, "scripts-gpus", "%s", rank->hook.visible);
    const struct gpu *own = rank->parent->gpu;
    FOR_EACH (gpu, allocation->used) {
        if (gpu_is_exclusive(*gpu))
            env_set(facts, "exclusive-gpu", "%s", gpu_label(*gpu).text);
        if (gpu_holds_job(*gpu) && (!own || own == *gpu))
            env_set(facts, "busy-gpu", "%s", gpu_label(*gpu).text);
    }
}

/* The advice. */

static void advise_by_rules(struct text *text, const struct advice_rule *rules,
                            const struct rank_watch *watch, const struct rank *rank)
{
    const struct plan *plan = watch->plan;
    AUTO_STRV struct strv facts = strv_copy(watch->settings.items);
    machine_facts_add(&facts);
    add_oom_facts(&facts, watch->oom_kills);
    add_interface_facts(&facts);
    add_job_facts(&facts, plan, rank);
    add_gpu_facts(&facts, plan->allocation, rank);
    if (advice_depends_on(rules, "busy-port"))
        add_port_facts(&facts, plan, rank);
    const json_t *error = error_of(rank);
    const char *path =
        text_or(field_text(error, "path"), field_text(json_object_get(error, "origin"), "path"));
    if (*path && advice_depends_on(rules, "disk-state")) {
        AUTO_FREE char *words = blocking_call(describe_disk, path, NULL, 0);
        env_set(&facts, "disk-state", "%s", text_or(words, path));
    }
    AUTO_ADVICE struct advice advice = advice_choose(rules, &facts);
    advice_add_lines(text, &advice);
}

static const char *advice_on_capture(const struct config *config, const struct rank *rank)
{
    if (rank->output || rank->is_child)
        return "";
    if (config->output.hidden[rank->local])
        return "\nnext: --local-ranks-filter discarded what it printed; add --tee 3 to keep that";
    return "\nnext: see the rank's output above; add --tee 3 to include it here";
}

static const char *advice_on_crash(const struct config *config, const struct rank *rank)
{
    if (rank->hook.crash)
        return "";
    /* With the hook and no crash from it, the script or the user has enabled faulthandler. */
    if (rank->hook.python)
        return "\nnext: see the Python stack that faulthandler printed";
    if (env_get(config->env, "PYTHONFAULTHANDLER"))
        return "";
    return "\nnext: if it is Python, PYTHONFAULTHANDLER=1 prints the line that called it";
}

static const struct known_error *find_known_error(const struct rank *rank)
{
    AUTO_FREE char *message = error_text(rank);
    const json_t *exception = rank_exception(rank);
    const struct known_error *reported = known_error_find(message);
    bool is_secondary = reported && reported->secondary;
    if (is_secondary && exception && !exception_secondary_error(exception))
        return NULL;
    /* For NCCL errors the reason is often only in the log. Other exceptions include it. */
    if (*message && !strcasestr(message, "nccl"))
        return reported;
    const struct known_error *printed = rank_printed_error(rank);
    bool printed_says_more = is_secondary && printed && !printed->secondary;
    return !reported || printed_says_more ? printed : reported;
}

/* For a rank that has exited, or has raised, with no known error. */
static void advise_on_arguments(struct text *text, const struct config *config,
                                const struct rank *rank)
{
    /* As in `gpulaunch train.py --detach`. */
    const char *message = text_or(rank->hook.usage_error, last_lines(or_empty(rank->output), 5));
    bool refused =
        strstr(message, "unrecognized arguments") || strcasestr(message, "no such option");
    /* If the error text is not known, exit code 2 usually means bad arguments. */
    bool may_have =
        !*message && !rank->hook.exception && status_exit_code(rank->process.status) == EXIT_USAGE;
    AUTO_TEXT struct text ours = {0};
    for (char **word = config->command.items + 1; *word; word++) {
        AUTO_FREE char *name = copy_until(*word, "=");
        int id = option_find(*word);
        bool is_ours = id >= 0 && option_applies(&option_specs[id], config->command_id);
        bool was_refused = refused && strstr(message, name);
        if (is_ours && (may_have || was_refused))
            text_item(&ours, ", ", "%s", name);
    }
    bool has_said_nothing = !rank->hook.reporter && !rank->hook.exception;
    bool has_no_hook = config->program == PROGRAM_NATIVE || !config->hook;
    AUTO_TEXT struct text frames = {0};
    stack_describe(&frames, json_object_get(rank_exception(rank), "frames"), 3);
    if (ours.length)
        text_printf(text, "\nnext: %sgpulaunch's own options go before the script; move %s there",
                    refused ? "" : "if it refused its arguments: ", ours.data);
    else if (has_said_nothing && has_no_hook && !rank->process.exec_errno)
        text_printf(text, "%s", advice_on_capture(config, rank));
    else if (strstr(text_get(&frames), ".local_rank") && !config->local_rank_option &&
             !config->exec)
        text_printf(text, "\nnext: if the script expects a --local-rank argument, add "
                          "--pass-local-rank, or --pass-local-rank=underscore for --local_rank");
}

/* Adds "cause:" and "next:" lines from the rank's error text or its signal, if there are any. */
static void advise(struct text *text, const struct rank_watch *watch, const struct rank *rank)
{
    static const struct advice_rule more_time = {"", "", MORE_TIME_FIX};
    if (field_bool(rank_exception(rank), "after_abort")) /* it comes from wrong data */
        return;
    const struct config *config = watch->plan->config;
    int signal = rank->stopped || rank->hook.exception ? 0 : rank_signal(rank);
    const struct known_error *known = find_known_error(rank);
    enum secondary_error error = rank_secondary_error(rank);
    if (known && (!signal || signal == SIGABRT))
        advise_by_rules(text, known->rules, watch, rank);
    else if (!signal || rank->aborted_by)
        advise_on_arguments(text, config, rank);
    else if (known_error_signal(signal))
        advise_by_rules(text, known_error_signal(signal), watch, rank);
    else if (error == SECONDARY_TIMEOUT)
        advise_by_rules(text, &more_time, watch, rank);
    else if (signal == SIGABRT)
        text_printf(text, "%s%s",
                    error == SECONDARY_MISMATCH
                        ? "\ncause: gloo aborts like this when the ranks pass different sizes or "
                          "dtypes, or call different collectives"
                        : "",
                    advice_on_capture(config, rank));
    else if (signal == SIGSEGV || signal == SIGILL || signal == SIGFPE)
        text_printf(text, "\ncause: native code crashed%s", advice_on_crash(config, rank));
}

/* The report. */

/* This waits for files, during which the ranks' states could change unless the hook is frozen. */
static void explain_failure(const struct rank_watch *watch, struct rank *rank)
{
    if (rank_has_died(rank) || error_of(rank) || rank->hook.exit_code > 0) {
        AUTO_TEXT struct text advice = {0};
        advise(&advice, watch, rank);
        set_text(&rank->advice, advice.data);
        stack_add_code(json_object_get(rank->hook.crash, "stack"));
    }
    if (rank->process.exec_errno && !rank->exec_failure) {
        const char *program = watch->plan->program;
        AUTO_FREE char *content = blocking_read(program);
        rank->exec_failure = program_explain(program, rank->process.exec_errno, content);
    }
}

json_t *node_report_make(const struct rank_watch *watch, struct rank_list ranks,
                         struct node_report report, double shift)
{
    /* These are left out for the further ranks, once the message to the endpoint grows too long. */
    AUTO_STRV struct strv bulky = strv_split("stack outside_stack awaited_stack exception handling "
                                             "recorded crash remembered output advice",
                                             " ");
    json_auto_t *records = json_array();
    size_t size = 0;
    FOR_RANKS (rank, ranks) {
        if (watch->hook.frozen)
            explain_failure(watch, rank);
        json_t *record = rank_to_json(*rank, clock_now() + shift - loop_now(), shift);
        if (watch->plan->membership.nodes > 1)
            size += json_dumpb(record, NULL, 0, JSON_COMPACT);
        for (size_t i = 0; size > WIRE_MESSAGE_MAX / 4 && i < bulky.count; i++)
            json_object_del(record, bulky.items[i]);
        json_array_append_new(records, record);
    }
    report.p2p_is_no_cause =
        watch->plan->gpus_checked || strv_has(&watch->settings, "NCCL_P2P_DISABLE=1");
    json_auto_t *reason = watch->abort_reason.kind ? cause_to_json(&watch->abort_reason) : NULL;
    AUTO_FREE char *link_errors = gpu_monitor_link_errors(&watch->monitor);
    report.link_errors = link_errors;
    report.ranks = records;
    report.host = host_name();
    report.abort_reason = reason;
    report.store_death = watch->store->death;
    report.store_absent = watch->store->absent;
    return fields_write(&report, node_report_fields);
}
