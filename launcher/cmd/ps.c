/* `gpulaunch ps`: collects the GPUs, their processes, the queue and this user's jobs. The table of
 * GPUs is made from their JSON, so the two agree. */
#include "base/host.h"
#include "health/checks/checks.h"
#include "launcher/cmd/commands.h"
#include "launcher/cmd/gpu_usage.h"
#include "launcher/cmd/ps_jobs.h"

#define SECONDS_TO_WATCH 1 /* orphaned ranks, to see whether they work */
#define RECENT_JOBS 10
#define MOST_LINES_OF_GPU 6

/* `process` is NULL for a pid of NVML's that holds no GPU here. */
static json_t *process_to_json(pid_t pid, int64_t bytes, const struct process *process)
{
    json_t *object =
        json_pack("{si sn sb sb sn sn sn so sn}", "pid", pid, "user", "leftover", false, "orphan",
                  false, "why", "job", "command", "memory", encode_known(bytes), "seconds");
    if (!process)
        return object;
    AUTO_FREE char *command = process_command(process);
    fields_add(
        object,
        json_pack("{so sb sb so so so sI}", "user",
                  encode_text(user_name(process_user(process)).text), "leftover",
                  process->kind == PROCESS_LEFTOVER, "orphan", process->kind == PROCESS_ORPHAN,
                  "why", encode_text(process->kind ? process->why : NULL), "job",
                  encode_text(process->origin == ORIGIN_GPULAUNCH ? process->job : NULL), "command",
                  encode_text(command), "seconds", (json_int_t)proc_age(&process->proc)));
    return object;
}

static json_t *list_processes(const struct gpu_usage *usage, const struct gpu *gpu)
{
    json_t *list = json_array();
    FOR_EACH (listed, gpu->processes)
        json_array_append_new(list,
                              process_to_json(listed->pid, listed->bytes,
                                              process_find_listed(&usage->table, listed->pid)));
    /* Every data loader holds its rank's device files, so not every holder is listed. */
    bool unexplained = gpu_usage_unexplained(usage, gpu) > 0;
    FOR_EACH (process, usage->table) {
        if (gpu->is_slice || !(process_gpus(process) & ~process->listed & gpu_bit(gpu)))
            continue;
        bool is_top_holder = !process->parent || !(process_gpus(process->parent) & gpu_bit(gpu));
        if (process->kind != PROCESS_NORMAL || (is_top_holder && unexplained))
            json_array_append_new(list, process_to_json(process->proc.pid, -1, process));
    }
    return list;
}

/* Why `--gpus auto` would never take this GPU, or NULL. A fabric that is not ready does not count,
 * since a launch waits for that. */
static char *find_fault(const struct inventory *inventory, const struct gpu *gpu)
{
    if (*gpu->fault)
        return xstrdup(gpu->fault);
    struct findings findings = {0};
    struct gpu_set alone = {&gpu, 1};
    check_gpus(&findings, &(struct facts){.inventory = inventory, .gpus = &alone});
    char *fault = NULL;
    int id = gpu_find_fault(&findings, gpu);
    if (id >= 0)
        fault = xformat("%s: %s", finding_ids[id], text_get(&findings.items[id].summary));
    findings_free(&findings);
    return fault;
}

static json_t *gpu_to_json(const struct gpu_usage *usage, const struct reservations *reserved,
                           const struct gpu *gpu)
{
    json_t *reservations = json_array();
    FOR_EACH (one, *reserved)
        if (*one->job && same_text(one->uuid, gpu->uuid))
            json_array_append_new(reservations, json_pack("{so so sI}", "user",
                                                          encode_text(user_name(one->user).text),
                                                          "job", encode_text(one->job), "seconds",
                                                          (json_int_t)one->age));
    AUTO_FREE char *fault = find_fault(&usage->inventory, gpu);
    const char *state = "idle";
    if (*gpu->fault || (!gpu->processes.known && gpu->memory_used < 0))
        state = "unknown";
    else if (fault)
        state = "faulty";
    else if (gpu_is_busy(gpu))
        state = "busy";
    else if (json_array_size(reservations))
        state = "reserved";
    return json_pack("{si so so sb ss so so so so so so}", "index", gpu->index, "uuid",
                     encode_text(text_or(gpu->uuid, NULL)), "name", encode_text(gpu->name), "idle",
                     same_text(state, "idle"), "state", state, "fault", encode_text(fault),
                     "memory_used", encode_known(gpu->memory_used), "memory_total",
                     encode_known(gpu->memory_total), "load", encode_known(gpu->load),
                     "reservations", reservations, "processes", list_processes(usage, gpu));
}

/* What the lines of a GPU show, each like a process with a "command": its fault, the processes
 * that `clean` may kill, the others, and the reservations of jobs that have no process there. */
static json_t *list_holders(const json_t *row, bool *needs_cleaning)
{
    json_t *holders = json_array();
    AUTO_STRV struct strv jobs = {0};
    size_t marked = 0;
    size_t i;
    json_t *holder;
    json_array_foreach (json_object_get(row, "processes"), i, holder) {
        bool is_marked = field_bool(holder, "orphan") || field_bool(holder, "leftover");
        json_array_insert(holders, is_marked ? marked++ : i, holder);
        strv_add(&jobs, field_text(holder, "job"));
    }
    json_array_foreach (json_object_get(row, "reservations"), i, holder) {
        const char *job = field_text(holder, "job");
        json_object_set_new(holder, "command",
                            encode_text(make_label("(reserved for job %s)", job).text));
        if (!strv_has(&jobs, job))
            json_array_append(holders, holder);
    }
    bool is_unexplained = !json_array_size(holders) && same_text(field_text(row, "state"), "busy");
    *needs_cleaning |= marked || is_unexplained;
    const char *remark = is_unexplained ? "(no process can be seen)" : field_text(row, "fault");
    if (*remark || !json_array_size(holders))
        json_array_insert_new(holders, 0, json_pack("{ss}", "command", remark));
    return holders;
}

/* The last four cells of a line. `more` holders have no line. */
static void add_holder(struct table *table, const json_t *holder, size_t more)
{
    json_int_t pid = field_int(holder, "pid");
    json_int_t seconds = field_int(holder, "seconds");
    const char *user = field_text(holder, "user");
    const char *command = field_text(holder, "command");
    const char *mark = field_bool(holder, "orphan") ? "ORPHAN " : "";
    if (field_bool(holder, "leftover"))
        mark = "LEFTOVER ";
    if (*command == '/') /* without the program's folder */
        command = (char *)memrchr(command, '/', strcspn(command, " ")) + 1;
    if (pid >= 0 && !*user) {
        user = "?";
        command = "(gone, or outside this container)";
    }
    AUTO_TEXT struct text pids = {0};
    if (pid >= 0)
        text_printf(&pids, "%lld", pid);
    if (more)
        text_item(&pids, " ", "+%zu", more);
    table_add(table, "%s", user);
    table_add(table, "%s", text_get(&pids));
    table_add(table, "%s", seconds < 0 ? "" : show_span((double)seconds).text);
    table_add(table, "%s%s", mark, command);
}

/* They get half of the screen. */
static void print_gpus(struct text *text, const struct inventory *inventory, const json_t *rows,
                       struct screen screen)
{
    AUTO_TABLE struct table table = table_with_titles("GPU|STATE|GiB|LOAD|USER|PID|FOR|COMMAND");
    size_t most_lines = MAX(1, MIN(screen.lines / 2 / inventory->count, MOST_LINES_OF_GPU));
    bool needs_cleaning = false;
    FOR_EACH (gpu, *inventory) {
        const json_t *row = json_array_get(rows, (size_t)(gpu - inventory->items));
        json_auto_t *holders = list_holders(row, &needs_cleaning);
        table_add(&table, gpu->is_slice ? "%d %.12s" : "%d", gpu->index, gpu->uuid);
        table_add(&table, "%s", field_text(row, "state"));
        table_add(&table, "%s/%s", show_gibibytes(gpu->memory_used).text,
                  show_gibibytes(gpu->memory_total).text);
        table_add(&table, gpu->load < 0 ? "?" : "%d%%", (int)gpu->load);
        size_t last = MIN(json_array_size(holders), most_lines) - 1;
        for (size_t i = 0; i < last; i++) {
            add_holder(&table, json_array_get(holders, i), 0);
            table_add_same(&table, 4, "");
        }
        add_holder(&table, json_array_get(holders, last), json_array_size(holders) - 1 - last);
    }
    table_print(text, &table, screen.columns);
    if (needs_cleaning)
        text_printf(text, "gpulaunch clean shows what is left on the GPUs, and why.\n");
}

static void print_screen(const struct inventory *inventory, const json_t *gpus, const json_t *queue,
                         const struct selection *jobs, bool lists_all)
{
    struct screen screen = terminal_size(STDOUT_FILENO, 200);
    AUTO_TEXT struct text text = {0};
    if (lists_all)
        screen.lines = INT_MAX;
    if (inventory->count)
        print_gpus(&text, inventory, gpus, screen);
    else
        lines_add(&text, "", screen.columns, 4, "No GPUs: %s",
                  text_or(inventory->problem, "the driver lists none"));
    text_printf(&text, "\n");
    screen.lines -= MIN(screen.lines, lines_count(&text) + 1); /* one is for the next prompt */
    if (jobs->count)
        ps_jobs_print(&text, *jobs, queue, screen);
    else
        text_printf(&text, "You have no recorded jobs.\n");
    output_print(text.data);
}

static void print_json(const char *problem, json_t *gpus, json_t *queue,
                       const struct selection *jobs)
{
    json_t *listed = json_array();
    FOR_EACH (job, *jobs) {
        json_t *entry = record_to_listed(*job);
        json_t *waiter = json_array_get(queue, ps_queue_place(queue, (*job)->id) - 1);
        json_object_set_new(entry, "queue_place", encode_known(field_int(waiter, "place")));
        json_array_append_new(listed, entry);
    }
    json_auto_t *all = json_pack(
        "{si so so sO sO so}", "schema", 1, "host", encode_text(host_name()), "problem",
        encode_text(text_or(problem, NULL)), "gpus", gpus, "queue", queue, "jobs", listed);
    AUTO_FREE char *text = encode_document(all);
    output_print(text);
}

static int run(void *context, struct error *err)
{
    const struct config *config = context;
    const char *name = config->command.items[0];
    AUTO_GPU_USAGE struct gpu_usage usage = {0};
    if (gpu_usage_make(&usage, config, READ_MARKED, SECONDS_TO_WATCH, err) < 0)
        return -1;
    /* Only now, since reading the GPUs may have taken seconds. */
    AUTO_RECORDS struct records records = {config->env, .typed = config->command};
    records_read(&records, config->sharing.all ? SIZE_MAX : RECENT_JOBS);
    const struct inventory *inventory = &usage.inventory;
    AUTO_SNAPSHOT struct snapshot snapshot = snapshot_take(inventory, config->env);
    json_auto_t *queue = ps_queue_make(&snapshot, inventory);

    AUTO_SELECTION struct selection named = records_named(&records, name);
    if (name && !named.count)
        return FAIL(err, EXIT_USAGE,
                    "you have no job named '%.100s'; gpulaunch ps lists your jobs; to launch a "
                    "script named ps, write ./ps",
                    name);
    AUTO_SELECTION struct selection jobs =
        ps_jobs_order(&named, queue, name || config->check.json ? NULL : &records);
    json_auto_t *gpus = json_array();
    FOR_EACH (gpu, *inventory)
        json_array_append_new(gpus, gpu_to_json(&usage, &snapshot.reserved, gpu));
    if (config->check.json)
        print_json(inventory->problem, gpus, queue, &jobs);
    else
        print_screen(inventory, gpus, queue, &jobs, name || config->sharing.all);
    return 0;
}

int command_ps(const struct config *config, struct error *err)
{
    if (config->command.count > 1)
        return FAIL(err, EXIT_USAGE,
                    "ps takes one name, but was also given '%s'; to launch a script named ps, "
                    "write ./ps",
                    config->command.items[1]);
    return command_supervise(config, run, (void *)config);
}
