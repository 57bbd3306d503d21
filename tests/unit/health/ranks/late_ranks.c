#include "health/ranks/late_ranks.h"
#include "tests/unit/unit.h"

#define IN(call, name, backend, ranks)                                                             \
    "{\"call\":" #call ",\"group\":{\"name\":\"" name "\",\"backend\":\"" backend                  \
    "\",\"ranks\":" ranks "}}"
#define INIT(call) IN(call, "init_process_group", "nccl", "null")
#define NEW(call, ranks) IN(call, "new_group", "gloo", ranks)
#define AFTER(call) "{\"call\":" #call "}"
#define EVEN "[[0,2,2]]"

/* NULL is a rank with no hook. */
static const struct {
    const char *forming[3];
    const char *absent;
    int late_call, world_size;
    const char *first_line;
} cases[] = {
    {{INIT(1), "{}", INIT(1)},
     "[]",
     0,
     3,
     "ranks 0,2 are waiting in init_process_group for rank 1"},
    {{NULL, NULL, NULL}, "[1,2]", 0, 3, "rank 0 is waiting in init_process_group for ranks 1,2"},
    {{NULL, NULL, NULL}, "[]", 0, 3, ""},
    {{INIT(1), INIT(1), INIT(1)}, "[]", 0, 3, ""},
    {{NEW(2, EVEN), AFTER(1), AFTER(1)}, "[]", 1, 3, "rank 0 is waiting in new_group for rank 2"},
    {{NEW(2, "[]"), AFTER(1), AFTER(1)}, "[]", 1, 3, ""},
    {{NEW(3, EVEN), AFTER(3), NEW(2, EVEN)},
     "[]",
     0,
     3,
     "rank 2 is waiting in new_group for rank 0"},
    /* Rank 0 is slow in a call that waits for nobody, and the others have gone on. */
    {{INIT(1), NEW(2, "null"), NEW(2, "null")}, "[]", 0, 3, ""},
    {{INIT(1), NEW(2, "null"), NEW(2, "null")},
     "[]",
     1,
     3,
     "ranks 1,2 are waiting in new_group for rank 0"},
    {{IN(2, "new_group", "nccl", EVEN), AFTER(3), NEW(3, EVEN)}, "[]", 1, 3, ""},
    /* A second world, and one that the script has made smaller than the job. */
    {{INIT(2), AFTER(1), INIT(2)},
     "[]",
     1,
     3,
     "ranks 0,2 are waiting in init_process_group for rank 1"},
    {{INIT(1), "{}", "{}"}, "[1,2]", 0, 2, ""},
};

TABLE_TEST(only_a_member_that_has_not_come_is_named, cases)
{
    json_auto_t *owned = json_pack("[o]", json_loads(cases[_i].absent, 0, NULL));
    struct node_report node = {.store_absent = json_array_get(owned, 0),
                               .late_call = cases[_i].late_call};
    struct rank_state states[3];
    for (int i = 0; i < 3; i++) {
        rank_state_init(&states[i], i);
        states[i].host = "host";
        states[i].beating = states[i].has_hook = cases[_i].forming[i] != NULL;
        states[i].is_child = true;
        states[i].group = (struct group_arguments){i, cases[_i].world_size, 1, false};
        states[i].forming = states[i].has_hook ? json_loads(cases[_i].forming[i], 0, NULL) : NULL;
        json_array_append_new(owned, states[i].forming);
    }
    json_auto_t *answer = late_ranks_report(&(struct all_ranks){&node, 1, states, 3});
    const char *report = field_text(answer, "report");
    AUTO_FREE char *first_line = xstrndup(report, strcspn(report, "\n"));
    ck_assert_str_eq(first_line, cases[_i].first_line);
    ck_assert_ptr_null(strstr(report, "have reported"));
}
