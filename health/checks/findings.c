#include "health/checks/findings.h"

const char *const finding_ids[FINDING_COUNT] = {
#define FINDING(constant, id) id,
#include "health/checks/findings.def"
};

static void clear(struct finding *finding)
{
    text_free(&finding->summary);
    text_free(&finding->fix);
    gpu_set_free(&finding->gpus);
}

struct finding *finding_note(struct findings *findings, enum finding_id id, enum status status,
                             const char *fix, const char *format, ...)
{
    struct finding *finding = &findings->items[id];
    if (status < finding->status)
        return finding;
    if (status > finding->status)
        clear(finding);
    finding->status = status;
    FORMAT_ARGUMENTS(summary, format);
    if (!strstr(text_get(&finding->summary), summary))
        text_item(&finding->summary, "\n", "%s", summary);
    if (fix && !strstr(text_get(&finding->fix), fix))
        text_item(&finding->fix, "\n", "%s", fix);
    return finding;
}

void finding_list_gpu(struct finding *finding, enum status status, const struct gpu *gpu)
{
    if (finding->status == status && gpu_set_position(&finding->gpus, gpu) < 0)
        gpu_set_add(&finding->gpus, gpu);
}

void findings_skip(struct findings *findings, const char *groups, const char *why)
{
    AUTO_STRV struct strv prefixes = strv_split(groups, " ");
    for (int id = 0; id < FINDING_COUNT; id++)
        for (size_t i = 0; i < prefixes.count; i++)
            if (findings->items[id].status == STATUS_NONE &&
                starts_with(finding_ids[id], prefixes.items[i]))
                finding_note(findings, (enum finding_id)id, STATUS_SKIP, NULL, "%s", why);
}

bool findings_fail_gpu(const struct findings *findings, const struct gpu *gpu)
{
    for (int id = 0; id < FINDING_COUNT; id++)
        if (findings->items[id].status == STATUS_FAIL &&
            gpu_set_position(&findings->items[id].gpus, gpu) >= 0)
            return true;
    return false;
}

size_t findings_count(const struct findings *findings, enum status status)
{
    size_t count = 0;
    for (int id = 0; id < FINDING_COUNT; id++)
        count += findings->items[id].status == status;
    return count;
}

void findings_free(struct findings *findings)
{
    for (int id = 0; id < FINDING_COUNT; id++)
        clear(&findings->items[id]);
    json_decref(findings->allreduce);
    json_decref(findings->cluster);
}
