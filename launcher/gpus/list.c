#include "launcher/gpus/list.h"

#include "base/parse.h"
#include "health/gpus/visible.h"
#include "launcher/config/gpu_syntax.h"

#define DEVICE_FILE "/dev/nvidia"

struct selection {
    const struct inventory *inventory;
    const char *inherited; /* CUDA_VISIBLE_DEVICES, or NULL */
    struct gpu_set visible;
    struct gpu_set *chosen;
    struct error *err;
};

static bool is_allowed(const struct gpu_set *visible, const struct gpu *gpu)
{
    for (size_t i = 0; i < visible->count; i++)
        if (visible->gpus[i] == gpu ||
            (!visible->gpus[i]->is_slice && visible->gpus[i]->index == gpu->index))
            return true;
    return false;
}

static int refuse_hidden_gpu(const struct selection *selection, const struct gpu *gpu)
{
    AUTO_TEXT struct text allowed = {0};
    for (size_t i = 0; i < selection->visible.count; i++)
        text_item(&allowed, ", ", "%s = cuda:%zu", gpu_label(selection->visible.gpus[i]).text, i);
    return FAIL(selection->err, EXIT_USAGE,
                "%s is outside the inherited CUDA_VISIBLE_DEVICES='%s', which allows %s\n"
                "--gpus takes nvidia-smi's numbers (GPU N), not a script's (cuda:N); choose among "
                "those allowed, or unset the variable if no scheduler set it",
                gpu_label(gpu).text, selection->inherited,
                allowed.length ? text_get(&allowed) : "no GPU");
}

static int choose(const struct selection *selection, const struct gpu *gpu)
{
    if (*gpu->fault)
        return FAIL(selection->err, EXIT_SETUP,
                    "%s cannot be used: %s; choose another, and show this to the administrator",
                    gpu_label(gpu).text, gpu->fault);
    if (selection->inherited && !is_allowed(&selection->visible, gpu))
        return refuse_hidden_gpu(selection, gpu);
    if (gpu_set_position(selection->chosen, gpu) >= 0)
        return FAIL(selection->err, EXIT_USAGE,
                    "%s is named twice; for several ranks on one GPU, add --nproc-per-node",
                    gpu_label(gpu).text);
    gpu_set_add(selection->chosen, gpu);
    return 0;
}

static int choose_index(const struct selection *selection, long index)
{
    const struct inventory *inventory = selection->inventory;
    for (size_t i = 0; i < inventory->count; i++)
        if (inventory->gpus[i].index == index && !inventory->gpus[i].is_slice)
            return choose(selection, &inventory->gpus[i]);
    return FAIL(selection->err, EXIT_USAGE, "there is no GPU %ld", index);
}

static int choose_uuid(const struct selection *selection, const char *item)
{
    const struct gpu *found = NULL;
    size_t skipped = strspn(item, HEX_DIGITS) == 8 ? strlen("GPU-") : 0;
    for (size_t i = 0; i < selection->inventory->count; i++) {
        const struct gpu *gpu = &selection->inventory->gpus[i];
        if (strlen(gpu->uuid) < skipped ||
            strncasecmp(gpu->uuid + skipped, item, strlen(item)) != 0)
            continue;
        if (found)
            return FAIL(selection->err, EXIT_USAGE, "several UUIDs begin with %s; type more of it",
                        item);
        found = gpu;
    }
    return found ? choose(selection, found)
                 : FAIL(selection->err, EXIT_USAGE, "no GPU has the UUID %s", item);
}

/* As in Slurm's gres.conf. Its number need not be nvidia-smi's. */
static int choose_device_file(const struct selection *selection, const char *item)
{
    const struct inventory *inventory = selection->inventory;
    const struct gpu *lost = NULL;
    int minor;
    if (!parse_int(item + strlen(DEVICE_FILE), 0, INT_MAX, &minor))
        return FAIL(selection->err, EXIT_USAGE, "'%.100s' is not the device file of a GPU", item);
    for (const struct gpu *gpu = inventory->gpus; gpu < inventory->gpus + inventory->count; gpu++) {
        if (!gpu->is_slice && !*gpu->fault && gpu_minor(gpu) == minor)
            return choose(selection, gpu);
        lost = *gpu->fault && !lost ? gpu : lost; /* NVML does not say which file it has */
    }
    return lost ? choose(selection, lost)
                : FAIL(selection->err, EXIT_USAGE, "no GPU has the device file %s", item);
}

static int choose_all(const struct selection *selection)
{
    bool limited = selection->inherited != NULL;
    const struct inventory *inventory = selection->inventory;
    for (size_t i = 0; i < (limited ? selection->visible.count : inventory->count); i++) {
        const struct gpu *gpu = limited ? selection->visible.gpus[i] : &inventory->gpus[i];
        if ((limited || gpu_set_position(&selection->visible, gpu) >= 0) &&
            choose(selection, gpu) < 0)
            return -1;
    }
    if (selection->chosen->count)
        return 0;
    return FAIL(selection->err, EXIT_USAGE, "no GPU is available%s",
                limited ? " inside the inherited CUDA_VISIBLE_DEVICES" : "");
}

static int choose_item(const struct selection *selection, const char *item)
{
    long first;
    long last;
    if (strcasecmp(item, "all") == 0)
        return choose_all(selection);
    if (starts_with(item, DEVICE_FILE))
        return choose_device_file(selection, item);
    if (gpu_item_is_uuid(item))
        return choose_uuid(selection, item);
    if (!gpu_item_is_range(item, &first, &last))
        return FAIL(selection->err, EXIT_USAGE,
                    "'%.100s' is not a GPU number, range or UUID; write 1,2,3 or 0-3, or all or "
                    "auto:N alone",
                    item);
    if (last < first)
        return FAIL(selection->err, EXIT_USAGE,
                    "the range %s is reversed; write %ld-%ld, or list the GPUs", item, last, first);
    for (long index = first; index <= last; index++)
        if (choose_index(selection, index) < 0)
            return -1;
    return 0;
}

int gpu_list_select(const char *typed, const struct inventory *inventory, char *const *env,
                    struct gpu_set *chosen, struct error *err)
{
    AUTO_GPU_SET struct gpu_set visible = visible_gpus(inventory, env, NULL);
    AUTO_STRV struct strv items = gpu_list_split(typed);
    struct selection selection = {inventory, env_get(env, "CUDA_VISIBLE_DEVICES"), visible, chosen,
                                  err};
    if (!items.count)
        return FAIL(err, EXIT_USAGE, "the list is empty; write 1,2,3 or 0-3 or all");
    int result = 0;
    for (size_t i = 0; i < items.count && result == 0; i++)
        result = choose_item(&selection, items.items[i]);
    int count;
    if (result < 0 && err->exit_code == EXIT_USAGE &&
        parse_int(typed, 1, (int)visible.count, &count))
        return FAIL(err, EXIT_USAGE,
                    "%s\n--gpus takes a list, not a count; for %d GPU%s, write --gpus auto:%d",
                    err->text, count, plural((size_t)count), count);
    return result;
}
