#include "launcher/cmd/gpu_usage.h"

#include "base/file.h"
#include "health/leftovers/leftovers.h"
#include "launcher/console/writer.h"
#include "launcher/gpus/query.h"
#include "launcher/process/loop.h"
#include "launcher/process/supervisor.h"

#include <pwd.h>
#include <stdio.h>
#include <unistd.h>

int64_t inquiry_unexplained(const struct inquiry *inquiry, const struct gpu *gpu)
{
    int64_t rest = gpu_job_memory(gpu);
    size_t i;
    const json_t *entry;
    json_array_foreach (gpu->processes, i, entry) {
        if (!process_may_be_listed(
                roster_find(&inquiry->roster, (pid_t)json_get_int(entry, "pid"))))
            continue;
        if (json_get_int(entry, "bytes") < 0)
            return 0; /* all of it may be this one's */
        rest -= json_get_int(entry, "bytes");
    }
    /* The driver's own tables grow with what is allocated, and are listed under nobody. */
    return rest > gpu_idle_memory_limit(gpu) + (gpu->memory_used / 50) ? rest : 0;
}

static void look(struct inquiry *inquiry, const struct config *config, enum roster_depth depth)
{
    survey_gpus(
        &inquiry->inventory,
        &(struct survey){.env = config->env,
                         .timeout = config->check.timeout,
                         .depth = INVENTORY_USE,
                         .in_order = config->gpus && env_get(config->env, "CUDA_VISIBLE_DEVICES")});
    inquiry->roster = roster_take(&inquiry->inventory, depth);
    for (size_t i = 0; depth != ROSTER_ALL && i < inquiry->inventory.count; i++) {
        if (inquiry_unexplained(inquiry, &inquiry->inventory.gpus[i])) {
            roster_read_the_rest(&inquiry->roster, &inquiry->inventory);
            return;
        }
    }
}

int inquiry_make(struct inquiry *inquiry, const struct config *config, enum roster_depth depth,
                 double seconds, struct error *err)
{
    look(inquiry, config, depth);
    if (leftovers_judge(&inquiry->roster, &inquiry->inventory, NULL, 0) && seconds > 0) {
        AUTO_INQUIRY struct inquiry before = *inquiry;
        supervisor_wait(loop_now()); /* so that the scan's own time does not count as watching */
        supervisor_pause(seconds);
        look(inquiry, config, depth);
        leftovers_judge(&inquiry->roster, &inquiry->inventory, &before.roster, seconds);
    }
    return supervisor_check_stop(err);
}

struct label inquiry_user(uid_t uid)
{
    struct label name;
    const struct passwd *entry = getpwuid(uid);
    if (entry)
        snprintf(name.text, sizeof name.text, "%s", entry->pw_name);
    else
        snprintf(name.text, sizeof name.text, "%u", uid);
    return name;
}

void inquiry_free(struct inquiry *inquiry)
{
    roster_free(&inquiry->roster);
    inventory_free(&inquiry->inventory);
}

void inquiry_print(const char *text)
{
    AUTO_TEXT struct text safe = {0};
    text_add_printable(&safe, text);
    outlet_flush(1);
    file_write_all(STDOUT_FILENO, text_get(&safe), safe.length);
}
