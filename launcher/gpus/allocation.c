#include "launcher/gpus/allocation.h"

#include "base/parse.h"
#include "health/checks/checks.h"
#include "health/gpus/inventory.h"
#include "health/leftovers/leftovers.h"
#include "launcher/gpus/numa.h"

#define DEVICE_FILE "/dev/nvidia"

/* What auto avoids. Each cost is larger than any sum of the ones below it. */
#define COST_OF_SHARING 1e9
#define COST_OF_OTHER_MODEL 1e5
#define COST_OF_NO_NVLINK 100

struct selection {
    const struct inventory *inventory;
    const char *inherited; /* CUDA_VISIBLE_DEVICES, or NULL */
    struct gpu_set visible;
    struct gpu_set *chosen;
};

/* The GPUs that CUDA_VISIBLE_DEVICES allows, in nvidia-smi's order. */
static struct gpu_set allowed_gpus(const struct inventory *inventory, char *const *env)
{
    AUTO_GPU_SET struct gpu_set visible = visible_gpus(inventory, env, NULL);
    struct gpu_set ordered = {0};
    FOR_EACH (gpu, *inventory)
        if (gpu_set_position(&visible, gpu) >= 0)
            gpu_set_add(&ordered, gpu);
    return ordered;
}

static int choose(const struct selection *selection, const struct gpu *gpu, struct error *err)
{
    struct label name = gpu_label(gpu);
    if (*gpu->fault)
        return FAIL(err, EXIT_SETUP,
                    "%s cannot be used: %s; choose another, and show this to the administrator",
                    name.text, gpu->fault);
    bool is_allowed = !selection->inherited;
    AUTO_TEXT struct text allowed = {0};
    for (size_t i = 0; i < selection->visible.count; i++) {
        const struct gpu *visible = selection->visible.items[i];
        is_allowed |= visible == gpu || (!visible->is_slice && visible->index == gpu->index);
        text_item(&allowed, ", ", "%s = cuda:%zu", gpu_label(visible).text, i);
    }
    if (!is_allowed)
        return FAIL(
            err, EXIT_USAGE,
            "%s is outside the inherited CUDA_VISIBLE_DEVICES='%s', which allows %s\n"
            "--gpus takes nvidia-smi's numbers (GPU N), not a script's (cuda:N); choose among "
            "those allowed, or unset the variable if no scheduler set it",
            name.text, selection->inherited, text_or(allowed.data, "no GPU"));
    if (gpu_set_position(selection->chosen, gpu) >= 0)
        return FAIL(err, EXIT_USAGE,
                    "%s is named twice; for several ranks on one GPU, add --nproc-per-node",
                    name.text);
    gpu_set_add(selection->chosen, gpu);
    return 0;
}

static int choose_uuid(const struct selection *selection, const char *item, struct error *err)
{
    const struct gpu *found = NULL;
    size_t skipped = strspn(item, HEX_DIGITS) == 8 ? strlen("GPU-") : 0;
    FOR_EACH (gpu, *selection->inventory) {
        if (strncasecmp(gpu->uuid + strnlen(gpu->uuid, skipped), item, strlen(item)) != 0)
            continue;
        if (found)
            return FAIL(err, EXIT_USAGE, "several UUIDs begin with %s; type more of it", item);
        found = gpu;
    }
    return found ? choose(selection, found, err)
                 : FAIL(err, EXIT_USAGE, "no GPU has the UUID %s", item);
}

/* As in Slurm's gres.conf. Its number need not be nvidia-smi's. */
static int choose_device_file(const struct selection *selection, const char *item,
                              struct error *err)
{
    const struct gpu *lost = NULL;
    FOR_EACH (gpu, *selection->inventory) {
        if (*gpu->fault) /* NVML does not say which file a lost GPU has */
            lost = gpu;
        else if (!gpu->is_slice &&
                 same_text(item, make_label(DEVICE_FILE "%d", gpu_minor(gpu)).text))
            return choose(selection, gpu, err);
    }
    if (!lost)
        return FAIL(err, EXIT_USAGE, "no GPU has the device file %.100s", item);
    return choose(selection, lost, err);
}

static int choose_item(const struct selection *selection, const char *item, struct error *err)
{
    if (strcasecmp(item, "all") == 0) {
        FOR_EACH (gpu, selection->visible)
            if (choose(selection, *gpu, err) < 0)
                return -1;
        if (selection->chosen->count)
            return 0;
        return FAIL(err, EXIT_USAGE, "no GPU is available%s",
                    selection->inherited ? " inside the inherited CUDA_VISIBLE_DEVICES" : "");
    }
    if (starts_with(item, DEVICE_FILE))
        return choose_device_file(selection, item, err);
    if (gpu_item_is_uuid(item))
        return choose_uuid(selection, item, err);
    long first;
    long last;
    if (!gpu_item_is_range(item, &first, &last))
        return FAIL(err, EXIT_USAGE,
                    "'%.100s' is not a GPU number, range or UUID; write 1,2,3 or 0-3, or all or "
                    "auto:N alone",
                    item);
    if (last < first)
        return FAIL(err, EXIT_USAGE, "the range %s is reversed; write %ld-%ld, or list the GPUs",
                    item, last, first);
    for (long index = first; index <= last; index++) {
        const struct gpu *card = NULL;
        FOR_EACH (gpu, *selection->inventory)
            if (gpu->index == index && !gpu->is_slice)
                card = gpu;
        if (!card)
            return FAIL(err, EXIT_USAGE, "there is no GPU %ld", index);
        if (choose(selection, card, err) < 0)
            return -1;
    }
    return 0;
}

int gpu_list_select(const char *typed, const struct inventory *inventory, char *const *env,
                    struct gpu_set *chosen, struct error *err)
{
    const char *inherited = env_get(env, "CUDA_VISIBLE_DEVICES"); /* its order is kept */
    AUTO_GPU_SET struct gpu_set visible =
        inherited ? visible_gpus(inventory, env, NULL) : allowed_gpus(inventory, env);
    AUTO_STRV struct strv items = gpu_list_split(typed);
    struct selection selection = {inventory, inherited, visible, chosen};
    if (!items.count)
        return FAIL(err, EXIT_USAGE, "the list is empty; write 1,2,3 or 0-3 or all");
    int result = 0;
    for (size_t i = 0; i < items.count && result == 0; i++)
        result = choose_item(&selection, items.items[i], err);
    int count;
    if (result < 0 && err->exit_code == EXIT_USAGE &&
        parse_int(typed, 1, (int)visible.count, &count))
        return FAIL(err, EXIT_USAGE,
                    "%s\n--gpus takes a list, not a count; for %d GPU%s, write --gpus auto:%d",
                    err->text, count, plural((size_t)count), count);
    return result;
}

int gpu_find_fault(const struct findings *findings, const struct gpu *gpu)
{
    for (int id = 0; id < FINDING_COUNT; id++)
        if (id != FIND_DRIVER_FABRIC && findings->items[id].status == STATUS_FAIL &&
            gpu_set_position(&findings->items[id].gpus, gpu) >= 0)
            return id;
    return -1;
}

/* Adds who uses the GPU or has reserved it, if that keeps a job with this --min-free off it. */
static void describe_holders(struct text *why, const struct gpu *gpu, int64_t min_free,
                             const struct reservations *reserved)
{
    bool has_room = min_free && gpu->memory_free >= min_free && !gpu_is_exclusive(gpu);
    bool busy = gpu_is_busy(gpu);
    if (gpu_awaits_fabric(gpu)) {
        text_printf(why, "has not yet been set up by the fabric manager");
    } else if (busy && !has_room) {
        text_printf(why, "is in use by ");
        gpu_describe_users(why, gpu);
    }
    FOR_EACH (other, *reserved) {
        bool may_share = busy && has_room && other->age >= SECONDS_TO_SETTLE;
        if (other->inherited || may_share || !same_text(other->uuid, gpu->uuid))
            continue;
        text_printf(why, why->length ? "; " : "is ");
        reservation_describe(why, other);
    }
}

int64_t gpu_room(const struct gpu *gpu, const struct reservations *reserved)
{
    AUTO_TEXT struct text holders = {0};
    describe_holders(&holders, gpu, 1, reserved);
    if (holders.length)
        return 0;
    return gpu_is_busy(gpu) ? gpu->memory_free : GPU_ROOM_IDLE;
}

static double cost_of_adding(const struct gpu_set *group, const struct gpu *gpu)
{
    double cost = 0;
    if (gpu_is_busy(gpu))
        cost = COST_OF_SHARING - ((double)gpu->memory_free / (double)(1LL << 44));
    FOR_EACH (member, *group) {
        if (!same_text((*member)->name, gpu->name))
            cost += COST_OF_OTHER_MODEL;
        if (!gpu_has_nvlink_to(*member, gpu))
            cost += COST_OF_NO_NVLINK + gpu_pcie_distance(*member, gpu);
    }
    return cost;
}

const struct gpu *gpu_pick_nearest(const struct gpu_set *group, const struct gpu_set *available)
{
    const struct gpu *best = NULL;
    FOR_EACH (gpu, *available)
        if (gpu_set_position(group, *gpu) < 0 &&
            (!best || cost_of_adding(group, *gpu) < cost_of_adding(group, best)))
            best = *gpu;
    return best;
}

void gpu_pick_closest(struct gpu_set *picked, const struct gpu_set *available, size_t count)
{
    double least = INFINITY;
    /* From each GPU in turn, a group grows by its nearest neighbour. */
    FOR_EACH (first, *available) {
        AUTO_GPU_SET struct gpu_set group = {0};
        double cost = 0;
        for (const struct gpu *next = *first; next && group.count < count;
             next = gpu_pick_nearest(&group, available)) {
            cost += cost_of_adding(&group, next);
            gpu_set_add(&group, next);
        }
        if (cost >= least)
            continue;
        least = cost;
        gpu_set_free(picked);
        FOR_EACH (gpu, *available)
            if (gpu_set_position(&group, *gpu) >= 0)
                gpu_set_add(picked, *gpu);
    }
}

/* Adds why the GPUs that are not `allowed` are missing. */
static void describe_others(struct text *report, const struct inventory *inventory,
                            const struct gpu_set *allowed, const char *inherited)
{
    FOR_EACH (gpu, *inventory)
        if (!inherited && *gpu->fault && gpu_set_position(allowed, gpu) < 0)
            text_printf(report, "\n%s cannot be used: %s", gpu_label(gpu).text, gpu->fault);
    if (inherited && allowed->count < inventory->count)
        text_printf(report, "\nthe inherited CUDA_VISIBLE_DEVICES='%.200s' allows %zu", inherited,
                    allowed->count);
    if (!inventory->count)
        text_printf(report, "\n%s", text_or(inventory->problem, "there is no GPU"));
}

char *gpu_describe_need(const struct gpu_set *wanted, size_t count, int64_t min_free)
{
    struct label size = show_size((uint64_t)min_free);
    if (!wanted && min_free)
        return xformat("%zu GPU%s with %s free", count, plural(count), size.text);
    if (!wanted)
        return xformat("%zu idle GPU%s", count, plural(count));
    struct text text = {0};
    gpu_set_describe(&text, wanted);
    text_printf(&text, " to be idle");
    if (min_free)
        text_printf(&text, ", or to have %s free", size.text);
    return text.data;
}

enum pick gpu_survey(struct gpu_survey *survey, const struct config *config,
                     const struct inventory *inventory, const struct gpu_set *wanted,
                     const struct reservations *reserved, struct error *err)
{
    AUTO_TEXT struct text report = {0};
    AUTO_GPU_SET struct gpu_set allowed = {0};
    struct findings findings = {0};
    int64_t min_free = config->sharing.min_free;
    size_t count = survey->needed = wanted ? wanted->count : (size_t)config->sharing.auto_count;
    if (!wanted) {
        /* All launchers then reserve them in the same order. */
        allowed = allowed_gpus(inventory, config->env);
        describe_others(&report, inventory, &allowed, env_get(config->env, "CUDA_VISIBLE_DEVICES"));
        check_gpus(&findings, &(struct facts){.inventory = inventory, .gpus = &allowed});
    }
    const struct gpu_set *candidates = wanted ? wanted : &allowed;
    FOR_EACH (candidate, *candidates) {
        const struct gpu *gpu = *candidate;
        int fault = gpu_find_fault(&findings, gpu);
        AUTO_TEXT struct text why = {0};
        if (strv_has(&survey->excluded, gpu->uuid))
            text_printf(&why, "has failed under this job");
        else if (!wanted && gpu->mig_enabled)
            text_printf(&why, "is in MIG mode");
        else if (!wanted && !gpu->processes.known && gpu->memory_used < 0)
            text_printf(&why, "does not report whether it is in use");
        else if (fault >= 0)
            text_printf(&why, "is unhealthy (%s); see gpulaunch check", finding_ids[fault]);
        else if (gpu->memory_total >= 0 && gpu->memory_total < min_free)
            text_printf(&why, "has only %s in total", show_size((uint64_t)gpu->memory_total).text);
        if (!why.length) {
            gpu_set_add(&survey->usable, gpu);
            describe_holders(&why, gpu, min_free, reserved);
        }
        if (why.length)
            text_printf(&report, "\n%s %.400s", gpu_label(gpu).text, why.data);
        else
            gpu_set_add(&survey->available, gpu);
    }
    findings_free(&findings);
    size_t available = survey->available.count;
    if (available >= count)
        return PICKED;
    AUTO_FREE char *need = gpu_describe_need(wanted, count, min_free);
    const char *colon = report.length ? ":" : "";
    if (!wanted && count > inventory->count && inventory->count)
        error_set(err, EXIT_SETUP,
                  "the job needs %s, but this machine has only %zu, so waiting cannot help%s", need,
                  inventory->count, text_get(&report));
    else
        error_set(err, EXIT_SETUP, "the job needs %s, and %zu %s available%s%s", need, available,
                  available == 1 ? "is" : "are", colon, text_get(&report));
    return survey->usable.count < count ? PICK_NEVER : PICK_LATER;
}

void gpu_survey_free(struct gpu_survey *survey)
{
    gpu_set_free(&survey->usable);
    gpu_set_free(&survey->available);
}

uint64_t gpus_with_leftovers(const struct inventory *inventory, bool only_own)
{
    AUTO_PROCESS_TABLE struct process_table table = process_table_read(inventory, READ_MARKED);
    leftovers_classify(&table, inventory, NULL, 0);
    uint64_t bits = 0;
    FOR_EACH (row, table)
        if (row->kind == PROCESS_LEFTOVER && (!only_own || process_user(row) == geteuid()))
            bits |= process_gpus(row);
    return bits;
}

bool gpu_pick_describe_leftovers(struct text *text, const struct inventory *inventory)
{
    uint64_t bits = gpus_with_leftovers(inventory, true);
    AUTO_GPU_SET struct gpu_set held = {0};
    bool others = false;
    FOR_EACH (gpu, *inventory) {
        if (bits & gpu_bit(gpu))
            gpu_set_add(&held, gpu);
        else
            others |= gpu_is_busy(gpu);
    }
    if (!held.count)
        return false;
    text_printf(text, "\nleftovers of a dead job of yours hold ");
    gpu_set_describe(text, &held);
    text_printf(text, "; they will not end by themselves: run gpulaunch clean");
    return !others;
}

static int choose_visible(struct allocation *allocation, const struct config *config,
                          const char *picked, const struct inventory *inventory, struct error *err)
{
    if (inventory->driver == DRIVER_BROKEN)
        return FAIL(err, EXIT_SETUP, "%s", inventory->problem);
    if (config->sharing.auto_count && !picked) {
        AUTO_RESERVATIONS struct reservations reserved = reservations_read(config->env);
        AUTO_GPU_SURVEY struct gpu_survey survey = {0};
        if (gpu_survey(&survey, config, inventory, NULL, &reserved, err) != PICKED)
            return -1;
        gpu_pick_closest(&allocation->visible, &survey.available, survey.needed);
        return 0;
    }
    const char *list = config->sharing.auto_count ? picked : config->gpus;
    if (gpu_list_select(list, inventory, config->env, &allocation->visible, err) == 0)
        return 0;
    AUTO_TEXT struct text existing = {0};
    if (inventory->count) {
        text_printf(&existing, ":");
        inventory_describe(&existing, inventory);
    } else {
        text_printf(&existing,
                    " no GPU%s%s\nfor a CPU job, leave out --gpus and give --nproc-per-node",
                    *inventory->problem ? ": " : "", inventory->problem);
    }
    return FAIL(err, err->exit_code, "%s%s'%.200s': %s\nthis node has%s", config->gpus_source,
                *config->gpus_source == '-' ? " " : "=", config->gpus, err->text, existing.data);
}

/* Under srun and --hosts, the default is one rank for each GPU. */
static bool is_scheduled(const struct config *config)
{
    return config->meeting.role == SLURM_LAUNCHER || config->is_host_node;
}

int allocation_count_ranks(const struct config *config, int gpus)
{
    struct cpus cpus = cpus_allowed();
    if (config->count == COUNT_GIVEN)
        return config->ranks;
    if (config->count == COUNT_CPUS || (config->count == COUNT_AUTO && !gpus))
        return cpus_count(&cpus);
    if (config->count != COUNT_DEFAULT)
        return gpus;
    bool one_per_gpu = config->gpus || is_scheduled(config);
    return one_per_gpu && gpus && !config->exec ? gpus : 1;
}

int allocation_make(struct allocation *allocation, const struct config *config, const char *picked,
                    const struct inventory *inventory, struct error *err)
{
    *allocation = (struct allocation){.chosen = config->gpus != NULL, .pooled = config->exec};
    if (!allocation->chosen)
        allocation->visible = visible_gpus(inventory, config->env, NULL);
    else if (choose_visible(allocation, config, picked, inventory, err) < 0)
        return -1;
    bool asks_for_count = config->count == COUNT_GPUS || config->count == COUNT_AUTO;
    bool has_default_count = is_scheduled(config) && config->count == COUNT_DEFAULT;
    bool expects_gpus = config->is_host_node || env_get(config->env, "SLURM_STEP_GPUS");
    if ((asks_for_count || (has_default_count && expects_gpus)) &&
        inventory->driver == DRIVER_BROKEN)
        return FAIL(err, EXIT_SETUP, "cannot count the GPUs for --nproc-per-node: %s",
                    inventory->problem);
    int ranks = allocation->ranks = allocation_count_ranks(config, (int)allocation->visible.count);
    if (!ranks)
        return FAIL(err, EXIT_USAGE, "--nproc-per-node 'gpu': %s; give a number, or auto",
                    inventory->driver == DRIVER_READY ? "no GPU is visible" : inventory->problem);
    allocation->allocated = has_default_count || (is_scheduled(config) && asks_for_count);
    if (config->output.stdin_rank >= ranks)
        return FAIL(err, EXIT_USAGE, "--stdin-rank '%d': the local ranks are 0 to %d",
                    config->output.stdin_rank, ranks - 1);
    bool uses_all = allocation->chosen || allocation->pooled;
    for (size_t i = 0; i < allocation->visible.count && (uses_all || i < (size_t)ranks); i++)
        gpu_set_add(&allocation->used, allocation->visible.items[i]);
    return 0;
}

const struct gpu *allocation_gpu(const struct allocation *allocation, int local_rank)
{
    if (allocation->pooled || (size_t)local_rank >= allocation->used.count)
        return NULL;
    return allocation->used.items[local_rank];
}

void allocation_describe(struct text *text, const struct allocation *allocation)
{
    const struct gpu_set *used = &allocation->used;
    bool same_model = true;
    FOR_EACH (gpu, *used)
        same_model &= same_text((*gpu)->name, used->items[0]->name);
    for (size_t i = 0; i < used->count; i++) {
        if (i)
            text_printf(text, ", ");
        if (i < (size_t)allocation->ranks && !allocation->pooled)
            text_printf(text, "local rank %zu on ", i);
        text_printf(text, "%s = cuda:%zu", gpu_label(used->items[i]).text, i);
        if (!same_model || i + 1 == used->count)
            text_printf(text, " (%s)", used->items[i]->name);
    }
}

void allocation_free(struct allocation *allocation)
{
    gpu_set_free(&allocation->visible);
    gpu_set_free(&allocation->used);
}
