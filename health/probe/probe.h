/* The all-reduce probe: its plan, and the result made from what its ranks report.
 *
 * Each rank is a fresh process. It reads one request, then sends
 *     {"stage": NAME}                       before each step;
 *     {"offer": X, "sum": Y}                and waits for the greatest X, or else rank 0's,
 *                                           and the sum of all Y;
 *     {"error": TEXT} or {"result": {...}}  last.
 * The supervisor relays the offers and owns the deadline, so the ranks may block. CUDA and NCCL
 * are opened with dlopen, and only in these processes. So one binary builds without CUDA, tests the
 * libraries that torch will load, and survives a hung driver. */
#pragma once

#include "health/gpus/inventory.h"
#include "health/gpus/nccl_settings.h"
#include "health/gpus/nvidia.h"

#define PROBE_BYTES (256LL << 20)
#define AUTO_PROBE_RESULT __attribute__((cleanup(probe_result_free)))

/* The answer of find_libraries.py: what the ranks' torch will load. A text is "" if unknown. */
struct libraries {
    const char *python, *python_version;
    const char *torch, *torch_version, *cuda_version;
    const char *nccl, *cudart, *cublas; /* files */
    const char *nccl_wanted;            /* torch's requirement, such as nvidia-nccl-cu13==2.28.9 */
    bool nccl_built_in;
    const char *problem; /* why there is no answer */
    json_t *document;    /* owns the strings; NULL if no Python was looked for */
};

/* Takes ownership of the document, which may be NULL. */
struct libraries libraries_from_json(json_t *document);

enum probe_depth {
    PROBE_PLAIN,
    PROBE_TABLE, /* also smaller sizes, NCCL's diagnostics, and readings under load */
    PROBE_DEEP,  /* other collectives, pairs and copies, but no smaller sizes */
    PROBE_LOAD,  /* only products of matrices, without NCCL */
};

struct probe_plan {
    struct probe_span *span; /* NULL on one node */
    struct hold *hold;       /* of the ranks that import meanwhile; may be NULL */
    enum probe_depth depth;
    struct gpu_set gpus; /* one rank each */
    bool forced;         /* test them although they look busy */
    const char *nccl;    /* files; NULL or "" for the loader's */
    const char *cudart, *cublas;
    const char *python; /* set to go through PyTorch */
    char *const *env;
    const struct nccl_settings *settings; /* as they were read for this attempt */
    struct strv without;                  /* names that NCCL is not to take from nccl.conf */
    json_int_t bytes; /* to measure in place of PROBE_BYTES, on a fast network; or 0 */
    double timeout;
    double verify_timeout; /* a shorter limit for the first all-reduce alone; 0 for none */
};

/* In the order in which a rank reaches them. */
enum probe_stage {
    STAGE_START,
    STAGE_LOAD,
    STAGE_DEVICE,
    STAGE_INIT,
    STAGE_ALLOCATE,
    STAGE_VERIFY,
    STAGE_MEASURE,
    STAGE_COLLECTIVES,
    STAGE_PAIRS,
    STAGE_COPIES,
    STAGE_COMPUTE,
    STAGE_COUNT
};

enum probe_status {
    PROBE_PASSED,
    PROBE_NO_LIBRARY,
    PROBE_ERROR,
    PROBE_WRONG_SUM,
    PROBE_HUNG,
    PROBE_INTERRUPTED
};

/* What one rank measured. A reading that was not taken is -1, 0, "" or NULL. */
struct rank_result {
    const struct gpu *gpu;
    int64_t bytes;
    double seconds; /* for one all-reduce, as the mean of the ranks' medians */
    const char *nccl_version;
    json_t *nccl, *cudart, *sizes; /* only passed on to the reports */
    /* From PROBE_TABLE on. */
    int64_t slowdown, pcie_width, pcie_generation; /* under load */
    /* With PROBE_DEEP. */
    json_t *collectives; /* the bus bandwidth of each, by name */
    json_t *pairs;       /* GB/s each way, with each rank */
    double to_gpu_gbps, to_host_gbps;
    bool copies_are_near; /* they used memory near the GPU */
    /* With PROBE_LOAD. `seconds` is then the length of the test. */
    int64_t products;
    const char *wrong;           /* how the last products differed from the right one */
    double first_tflops, tflops; /* at the start, and in the second half */
    int64_t clock_mhz, celsius, power_limit_mw, default_power_mw; /* near the end */
    int64_t new_ecc_errors, xid;
};

struct rank_results {
    struct rank_result *items;
    size_t count;
};

extern const struct field rank_result_fields[];

struct probe_result {
    bool killed;        /* something other than gpulaunch killed a rank */
    bool had_wrong_sum; /* in our own probe, before it passed through PyTorch */
    enum probe_status status;
    char *failure;               /* the stage, the GPU and the library's message */
    const struct gpu *gpu;       /* the one GPU that is to blame, or NULL */
    const struct gpu *peer;      /* with which that one was exchanging data, or NULL */
    struct text diagnostics;     /* the lines of NCCL's own report */
    enum probe_stage stage;      /* that all ranks reached */
    double seconds[STAGE_COUNT]; /* in each, by the last rank */
    int64_t bytes;
    double algbw; /* GB/s, as nccl-tests defines them */
    double busbw;
    /* From NCCL's log, if the probe has passed. */
    struct label network;      /* such as "IB" or "Socket"; "" if unknown */
    char *transports;          /* such as "P2P/CUMEM NET/IB/0/GDRDMA" */
    char *log;                 /* of all ranks */
    struct rank_results ranks; /* one for each GPU of the plan, if all have finished */
    json_t *documents;         /* owns what `ranks` points to */
};

/* Whether it was run, and did not pass. */
bool probe_failed(const struct probe_result *result);
bool probe_hung_in_first_allreduce(const struct probe_result *result);
/* The "allreduce" object of the reports, for a probe that passed. */
json_t *probe_summary(const struct probe_plan *plan, const struct probe_result *result);
/* `slow` has passed, and `again` is the same probe once more, since other work may have slowed it.
 * The faster one stays in `slow`. Wrong sums replace it too, and with `must_pass` any failure does.
 * Returns whether `again` has passed. */
bool probe_confirm(struct probe_result *slow, struct probe_result again, bool must_pass);
void probe_replace(struct probe_result *result, struct probe_result other);
void probe_result_free(struct probe_result *result);

/* The helper that is one rank. */
int probe_helper_main(void);
