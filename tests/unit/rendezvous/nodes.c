#include "health/probe/bisect.h"
#include "rendezvous/slurm.h"
#include "tests/unit/unit.h"

static const char *const lists[][2] = {
    {"gpu7", "gpu7"},
    {"gpu[08-10,3],login", "gpu08 gpu09 gpu10 gpu3 login"},
    {"r[1-2]n[9-10]-ib", "r1n9-ib r1n10-ib r2n9-ib r2n10-ib"},
    {"a-b-[001],c.d[0-1]", "a-b-001 c.d0 c.d1"},
    {"", NULL},
    {"n[", NULL},
    {"n[1", NULL},
    {"n[1-", NULL},
    {"n[2-1]", NULL},
    {"n[1,]", NULL},
    {"n]", NULL},
    {"n[[1]]", NULL},
    {"n[0-999999999]", NULL},
    {"n[1-9]m[1-9]k[1-9]", NULL},
};

TABLE_TEST(node_lists_expand_as_scontrol_shows_them, lists)
{
    AUTO_STRV struct strv names = {0};
    ck_assert(hostlist_expand(lists[_i][0], 100, &names) == (lists[_i][1] != NULL));
    AUTO_FREE char *joined = strv_command(&names);
    ck_assert(!lists[_i][1] || strcmp(joined, lists[_i][1]) == 0);
}

static const struct {
    const char *variables;
    enum slurm_role role;
    int launchers, rank;
} steps[] = {
    {"SLURM_LOCALID=0", SLURM_LAUNCHER, 2, 1},
    {"SLURM_LOCALID=1", SLURM_IDLE_TASK, 2, 1},
    {"SLURM_LOCALID=1 SLURM_GPUS_PER_TASK=1", SLURM_LAUNCHER, 8, 5},
    {"SLURM_LOCALID=1 SLURM_TRES_PER_TASK=cpu=4,gres/gpu=1", SLURM_LAUNCHER, 8, 5},
    {"SLURM_LOCALID=1 SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none", SLURM_IDLE_TASK, 2, 1},
};

TABLE_TEST(tasks_that_share_gpus_start_the_job_once, steps)
{
    AUTO_STRV struct strv env = strv_split(
        "SLURM_JOB_ID=9 SLURM_STEP_ID=1 SLURM_STEP_NODELIST=n[3-4] SLURM_STEP_NUM_TASKS=8 "
        "SLURM_NODEID=1 SLURM_PROCID=5 SLURM_TASK_PID=77",
        " ");
    AUTO_STRV struct strv more = strv_split(steps[_i].variables, " ");
    env_merge(&env, &more);
    struct slurm_step step;
    ck_assert(slurm_read(&step, env.items, 77, &(struct error){0}) == 0);
    ck_assert(step.role == steps[_i].role && strcmp(step.host, "n3") == 0);
    ck_assert(step.launchers == steps[_i].launchers && step.rank == steps[_i].rank);
}

struct fault {
    int nodes[2]; /* -1 for none */
    int probes;
};

static bool is_bad(void *context, struct node_set set)
{
    struct fault *fault = context;
    fault->probes++;
    ck_assert(set.end - set.first - (set.except >= set.first && set.except < set.end) >= 2);
    return node_set_has(set, fault->nodes[0]) || node_set_has(set, fault->nodes[1]);
}

TEST(one_bad_node_is_found_in_few_probes_and_two_blame_nobody)
{
    for (int nodes = 3; nodes <= 64; nodes++) {
        for (int at_fault = 0; at_fault < nodes; at_fault++) {
            struct fault one = {{at_fault, -1}, 0};
            struct fault two = {{at_fault, (at_fault + 1) % nodes}, 0};
            ck_assert_int_eq(narrow_nodes(nodes, is_bad, &one), at_fault);
            ck_assert_int_le(one.probes, 8);
            ck_assert_int_eq(narrow_nodes(nodes, is_bad, &two), -1);
        }
    }
}
