#include "launcher/gpus/auto_pick.h"

#include "health/checks/checks.h"
#include "health/gpus/nvml.h"
#include "health/gpus/visible.h"
#include "health/leftovers/leftovers.h"

/* Each cost is larger than any sum of the ones below it. */
#define COST_OF_SHARING 1e9
#define COST_OF_OTHER_MODEL 1e5
#define COST_OF_NO_NVLINK 100

/* Adds the reason if the GPU cannot be used, however long we wait. */
static void describe_if_unusable(struct text *why, const struct gpu *gpu,
                                 const struct findings *findings)
{
    if (gpu->mig_enabled)
        text_printf(why, "is in MIG mode");
    else if (!gpu->processes.known && gpu->memory_used < 0)
        text_printf(why, "does not report whether it is in use");
    for (int id = 0; id < FINDING_COUNT && !why->length; id++)
        if (id != FIND_DRIVER_FABRIC && findings->items[id].status == STATUS_FAIL &&
            gpu_set_position(&findings->items[id].gpus, gpu) >= 0)
            text_printf(why, "is unhealthy (%s); see gpulaunch check", finding_ids[id]);
}

static bool has_room(const struct gpu *gpu, const struct config *config)
{
    return config->sharing.min_free && gpu->memory_free >= config->sharing.min_free &&
           !gpu_is_exclusive(gpu);
}

/* Adds who uses the GPU or has reserved it, if that keeps us from taking it. */
static void describe_holders(struct text *why, const struct gpu *gpu, const struct config *config,
                             const struct reservations *reserved)
{
    bool shareable = has_room(gpu, config);
    if (gpu_awaits_fabric(gpu)) {
        text_printf(why, "has not yet been set up by the fabric manager");
    } else if (gpu_is_busy(gpu) && !shareable) {
        text_printf(why, "is in use by ");
        gpu_describe_users(why, gpu);
    }
    for (size_t i = 0; i < reserved->count; i++) {
        const struct reservation *other = &reserved->items[i];
        if (other->inherited || strcmp(other->uuid, gpu->uuid) != 0 ||
            (shareable && gpu_is_busy(gpu) && other->age >= SECONDS_TO_SETTLE))
            continue;
        text_printf(why, "%s", why->length ? "; " : "is ");
        reservation_describe(why, other);
    }
}

int64_t gpu_room(const struct gpu *gpu, const struct reservations *reserved)
{
    bool busy = gpu_is_busy(gpu);
    bool closed = gpu_awaits_fabric(gpu) || (busy && gpu_is_exclusive(gpu));
    for (const struct reservation *other = reserved->items;
         other && other < reserved->items + reserved->count; other++)
        closed |= !other->inherited && strcmp(other->uuid, gpu->uuid) == 0 &&
                  !(busy && other->age >= SECONDS_TO_SETTLE);
    if (closed || (busy && gpu->memory_free < 0))
        return 0;
    return busy ? gpu->memory_free : GPU_ROOM_IDLE;
}

static double distance(const struct gpu *a, const struct gpu *b)
{
    double cost = strcmp(a->name, b->name) == 0 ? 0 : COST_OF_OTHER_MODEL;
    if (gpu_has_nvlink_to(a, b))
        return cost;
    return cost + COST_OF_NO_NVLINK +
           (gpu_bit(b) ? a->pcie_distances[b->index] : NV_ACROSS_SOCKETS);
}

static double cost_of_adding(const struct gpu_set *group, const struct gpu *gpu)
{
    double cost = 0;
    if (gpu_is_busy(gpu))
        cost = COST_OF_SHARING - ((double)gpu->memory_free / (double)(1LL << 44));
    for (size_t i = 0; i < group->count; i++)
        cost += distance(group->gpus[i], gpu);
    return cost;
}

const struct gpu *gpu_pick_nearest(const struct gpu_set *group, const struct gpu_set *available)
{
    const struct gpu *best = NULL;
    for (size_t i = 0; i < available->count; i++) {
        const struct gpu *gpu = available->gpus[i];
        if (gpu_set_position(group, gpu) < 0 &&
            (!best || cost_of_adding(group, gpu) < cost_of_adding(group, best)))
            best = gpu;
    }
    return best;
}

/* Adds the nearest neighbour until there are enough. Gives the group's cost. */
static double grow(struct gpu_set *group, const struct gpu *seed, const struct gpu_set *available,
                   size_t count)
{
    double total = 0;
    for (const struct gpu *next = seed; next && group->count < count;) {
        total += cost_of_adding(group, next);
        gpu_set_add(group, next);
        next = gpu_pick_nearest(group, available);
    }
    return total;
}

void gpu_pick_closest(struct gpu_set *picked, const struct gpu_set *available, size_t count)
{
    const struct gpu *best = NULL;
    double least = 0;
    for (size_t i = 0; i < available->count; i++) {
        AUTO_GPU_SET struct gpu_set group = {0};
        double cost = grow(&group, available->gpus[i], available, count);
        if (!best || cost < least) {
            best = available->gpus[i];
            least = cost;
        }
    }
    AUTO_GPU_SET struct gpu_set group = {0};
    grow(&group, best, available, count);
    for (size_t i = 0; i < available->count; i++)
        if (gpu_set_position(&group, available->gpus[i]) >= 0)
            gpu_set_add(picked, available->gpus[i]);
}

/* The GPUs that CUDA_VISIBLE_DEVICES allows. They are in nvidia-smi's order, so that all launchers
 * reserve them in the same order. */
static struct gpu_set allowed_gpus(const struct inventory *inventory, char *const *env,
                                   struct text *report)
{
    AUTO_GPU_SET struct gpu_set visible = visible_gpus(inventory, env, NULL);
    const char *inherited = env_get(env, "CUDA_VISIBLE_DEVICES");
    struct gpu_set allowed = {0};
    for (const struct gpu *gpu = inventory->gpus; gpu < inventory->gpus + inventory->count; gpu++) {
        if (gpu_set_position(&visible, gpu) >= 0)
            gpu_set_add(&allowed, gpu);
        else if (*gpu->fault && !inherited)
            text_printf(report, "\n%s cannot be used: %s", gpu_label(gpu).text, gpu->fault);
    }
    if (inherited && allowed.count < inventory->count)
        text_printf(report, "\nthe inherited CUDA_VISIBLE_DEVICES='%.200s' allows %zu", inherited,
                    allowed.count);
    if (!inventory->count)
        text_printf(report, "\n%s", *inventory->problem ? inventory->problem : "there is no GPU");
    return allowed;
}

void gpu_pick_describe_need(struct text *text, const struct config *config,
                            const struct gpu_set *wanted)
{
    const struct sharing_config *sharing = &config->sharing;
    if (wanted) {
        gpu_set_describe(text, wanted);
        text_printf(text, " to be idle%s", sharing->min_free ? ", or to have" : "");
    } else {
        text_printf(text, "%d %sGPU%s%s", sharing->auto_count, sharing->min_free ? "" : "idle ",
                    plural((size_t)sharing->auto_count), sharing->min_free ? " with" : "");
    }
    if (sharing->min_free)
        text_printf(text, " %s free", show_size((uint64_t)sharing->min_free).text);
}

enum pick gpu_survey(struct gpu_survey *survey, const struct config *config,
                     const struct inventory *inventory, const struct gpu_set *wanted,
                     const struct reservations *reserved, struct error *err)
{
    AUTO_TEXT struct text report = {0};
    AUTO_GPU_SET struct gpu_set allowed = {0};
    const struct gpu_set *available = &survey->available;
    struct findings findings = {0};
    if (!wanted) {
        allowed = allowed_gpus(inventory, config->env, &report);
        check_gpus(&findings, &(struct facts){.inventory = inventory, .gpus = &allowed});
    }
    const struct gpu_set *candidates = wanted ? wanted : &allowed;
    size_t count = wanted ? wanted->count : (size_t)config->sharing.auto_count;
    survey->needed = count;
    for (size_t i = 0; i < candidates->count; i++) {
        const struct gpu *gpu = candidates->gpus[i];
        AUTO_TEXT struct text why = {0};
        if (strv_has(&survey->excluded, gpu->uuid))
            text_printf(&why, "has failed under this job");
        else if (!wanted)
            describe_if_unusable(&why, gpu, &findings);
        if (!why.length && gpu->memory_total >= 0 && gpu->memory_total < config->sharing.min_free)
            text_printf(&why, "has only %s in total", show_size((uint64_t)gpu->memory_total).text);
        if (!why.length) {
            gpu_set_add(&survey->usable, gpu);
            describe_holders(&why, gpu, config, reserved);
        }
        if (why.length)
            text_printf(&report, "\n%s %.400s", gpu_label(gpu).text, why.data);
        else
            gpu_set_add(&survey->available, gpu);
    }
    findings_free(&findings);
    if (available->count >= count)
        return PICKED;
    AUTO_TEXT struct text need = {0};
    gpu_pick_describe_need(&need, config, wanted);
    if (!wanted && count > inventory->count && inventory->count)
        error_set(err, EXIT_SETUP,
                  "the job needs %s, but this machine has only %zu, so waiting cannot help%s",
                  text_get(&need), inventory->count, text_get(&report));
    else
        error_set(err, EXIT_SETUP, "the job needs %s, and %zu %s available%s%s", text_get(&need),
                  available->count, available->count == 1 ? "is" : "are", report.length ? ":" : "",
                  text_get(&report));
    return survey->usable.count < count ? PICK_NEVER : PICK_LATER;
}

void gpu_survey_free(struct gpu_survey *survey)
{
    gpu_set_free(&survey->usable);
    gpu_set_free(&survey->available);
}

bool gpu_pick_describe_leftovers(struct text *text, const struct inventory *inventory)
{
    AUTO_PROCESS_TABLE struct process_table table = process_table_read(inventory, READ_MARKED);
    leftovers_classify(&table, inventory, NULL, 0);
    uint64_t bits = 0;
    for (size_t i = 0; i < table.count; i++)
        if (table.items[i].kind == PROCESS_LEFTOVER && process_user(&table.items[i]) == geteuid())
            bits |= process_gpus(&table.items[i]);
    AUTO_GPU_SET struct gpu_set held = {0};
    bool others = false;
    for (const struct gpu *gpu = inventory->gpus; gpu < inventory->gpus + inventory->count; gpu++) {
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