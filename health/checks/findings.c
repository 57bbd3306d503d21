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
        return NULL;
    if (status > finding->status)
        clear(finding);
    finding->status = status;
    FORMAT_ARGUMENTS(summary, format);
    if (!strstr(text_get(&finding->summary), summary))
        text_item(&finding->summary, "\n", "%s", summary);
    if (fix && status >= STATUS_WARN && !strstr(text_get(&finding->fix), fix))
        text_item(&finding->fix, "\n", "%s", fix);
    return finding;
}

void finding_list_gpu(struct finding *finding, const struct gpu *gpu)
{
    if (finding && gpu_set_position(&finding->gpus, gpu) < 0)
        gpu_set_add(&finding->gpus, gpu);
}

void finding_note_gpu(struct findings *findings, enum finding_id id, enum status status,
                      const struct gpu *gpu, const char *fix, const char *format, ...)
{
    FORMAT_ARGUMENTS(text, format);
    struct finding *finding =
        finding_note(findings, id, status, fix, "%s: %s", gpu_label(gpu).text, text);
    if (status >= STATUS_WARN)
        finding_list_gpu(finding, gpu);
}

void findings_skip(struct findings *findings, const char *groups, const char *why)
{
    AUTO_STRV struct strv prefixes = strv_split(groups, " ");
    for (enum finding_id id = 0; id < FINDING_COUNT; id++)
        FOR_EACH (prefix, prefixes)
            if (findings->items[id].status == STATUS_NONE && starts_with(finding_ids[id], *prefix))
                finding_note(findings, id, STATUS_SKIP, NULL, "%s", why);
}

bool findings_fail_gpu(const struct findings *findings, const struct gpu *gpu)
{
    FOR_ARRAY (finding, findings->items, FINDING_COUNT)
        if (finding->status == STATUS_FAIL && gpu_set_position(&finding->gpus, gpu) >= 0)
            return true;
    return false;
}

size_t findings_count(const struct findings *findings, enum status status)
{
    size_t count = 0;
    FOR_ARRAY (finding, findings->items, FINDING_COUNT)
        count += finding->status == status;
    return count;
}

void findings_free(struct findings *findings)
{
    FOR_ARRAY (finding, findings->items, FINDING_COUNT)
        clear(finding);
    json_decref(findings->allreduce);
    json_decref(findings->cluster);
    json_decref(findings->comparison);
}
