/* The result of `gpulaunch check`: one finding for each id of findings.def.
 *
 * A finding fails only if NCCL cannot work on those GPUs, the hardware is faulty, or a limit that
 * the user stated is missed. What could not be read is skipped, never passed. */
#pragma once

#include "health/gpus/inventory.h"

enum finding_id {
#define FINDING(constant, id) FIND_##constant,
#include "health/checks/findings.def"
    FINDING_COUNT
};

/* A later one is more severe. */
enum status { STATUS_NONE, STATUS_SKIP, STATUS_PASS, STATUS_WARN, STATUS_FAIL };

struct finding {
    enum status status;
    struct text summary;
    struct text fix;
    struct gpu_set gpus;
    double seconds; /* of the stage that it is the first to report */
};

struct findings {
    struct finding items[FINDING_COUNT];
    json_t *allreduce;
    json_t *cluster;    /* the all-reduce across the nodes */
    json_t *comparison; /* this node's row of cluster.outliers */
    double seconds;     /* of the whole check */
};

extern const char *const finding_ids[FINDING_COUNT];

/* A more severe status replaces the finding's text, and an equal one adds to it. A less severe one
 * changes nothing, and returns NULL. So a rule can warn first, and then pass without a condition.
 * `fix` may be NULL, and is left out of a pass. */
struct finding *finding_note(struct findings *findings, enum finding_id id, enum status status,
                             const char *fix, const char *format, ...) PRINTF_LIKE(5, 6);
/* Adds a GPU to those that the finding names. It takes any result of finding_note. */
void finding_list_gpu(struct finding *finding, const struct gpu *gpu);
/* Both in one: the text follows the GPU's name. */
void finding_note_gpu(struct findings *findings, enum finding_id id, enum status status,
                      const struct gpu *gpu, const char *fix, const char *format, ...)
    PRINTF_LIKE(6, 7);
/* Skips those that have no status yet, of the ids that begin with one of the words of `groups`. */
void findings_skip(struct findings *findings, const char *groups, const char *why);
/* Whether some finding has failed on this GPU. */
bool findings_fail_gpu(const struct findings *findings, const struct gpu *gpu);
size_t findings_count(const struct findings *findings, enum status status);
void findings_free(struct findings *findings);

#define PASS(findings, id, ...) finding_note(findings, FIND_##id, STATUS_PASS, NULL, __VA_ARGS__)
#define SKIP(findings, id, ...) finding_note(findings, FIND_##id, STATUS_SKIP, NULL, __VA_ARGS__)
#define WARN(findings, id, fix, ...)                                                               \
    finding_note(findings, FIND_##id, STATUS_WARN, fix, __VA_ARGS__)
#define FAULT(findings, id, fix, ...)                                                              \
    finding_note(findings, FIND_##id, STATUS_FAIL, fix, __VA_ARGS__)
#define ON_GPU(status, findings, id, ...)                                                          \
    finding_note_gpu(findings, FIND_##id, STATUS_##status, __VA_ARGS__)
