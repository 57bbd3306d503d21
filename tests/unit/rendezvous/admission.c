#include "rendezvous/admission.h"
#include "tests/unit/unit.h"

static const struct rdzv_settings ours = {
    .purpose = "launch",
    .run_id = "none",
    .is_static = true,
    .least = 2,
    .most = 2,
    .node_rank = 1,
    .local_ranks = 8,
    .script = "train.py",
    .script_checksum = 7,
    .arguments = (char *const[]){(char[]){"--lr"}, (char[]){"1"}, (char[]){"--amp"}, NULL},
    .python = "/env/bin/python",
};

/* A node like the endpoint's own, but for these fields. */
static json_t *node_with(const char *fields)
{
    json_t *node = admission_request(&ours);
    fields_add(node, admission_command(&ours));
    json_t *changes = json_loads(fields, 0, NULL);
    ck_assert(changes);
    fields_add(node, changes);
    return node;
}

static void assert_says(const char *message, const char *part)
{
    ck_assert_msg(part ? message && strstr(message, part) : !message, "%s", or_empty(message));
}

static const char *const refusals[][2] = {
    {"{}", NULL},
    {"{\"run_id\": \"other\"}", "its --rdzv-id is 'other'"},
    {"{\"uid\": 123456789}", NULL},
    {"{\"user\": \"someone else\"}", NULL},
    {"{\"uid\": 123456789, \"user\": \"someone else\"}", "its user is someone else"},
    {"{\"purpose\": \"check\"}", "it is a check"},
    {"{\"static\": false}", "--rdzv-backend static"},
    {"{\"most\": 4}", "it has --nnodes 2:4, and the endpoint --nnodes 2"},
    {"{\"node_rank\": 2}", "out of range"},
    {"{\"node_rank\": -1}", "out of range"},
    {"{\"ranks\": 0}", "a job has at most"},
    {"{\"ranks\": 1048576}", "a job has at most"},
};

TABLE_TEST(a_node_is_refused_only_for_a_reason, refusals)
{
    struct round round;
    round_open(&round, &ours, 0);
    round_join(&round, 0, 8, true);
    json_auto_t *node = node_with(refusals[_i][0]);
    AUTO_FREE char *why = admission_find_other_job(&ours, node);
    if (!why)
        why = admission_find_mismatch(&round, node, NULL);
    assert_says(why, refusals[_i][1]);
    free(round.items);
}

static const struct {
    char *(*compare)(const struct rdzv_settings *rdzv, const json_t *node);
    const char *fields, *warning;
} differences[] = {
    {admission_compare_script, "{}", NULL},
    {admission_compare_script, "{\"script\": \"eval.py\"}", "runs eval.py"},
    {admission_compare_script, "{\"checksum\": 8}", "copy the same file"},
    {admission_compare_script, "{\"checksum\": 0}", NULL},
    {admission_compare_arguments, "{}", NULL},
    {admission_compare_arguments, "{\"arguments\": \"--lr 2 --amp\"}", "has '--lr 2', but"},
    {admission_compare_arguments, "{\"arguments\": \"--lr 1\"}", "has nothing in that place"},
    {admission_compare_arguments, "{\"arguments\": \"--lr 1 --amp --amp\"}", "has '--amp', but"},
    {admission_compare_arguments, "{\"arguments\": \"x\", \"script\": \"eval.py\"}", NULL},
    {admission_compare_python, "{}", NULL},
    {admission_compare_python, "{\"python\": null}", NULL},
    {admission_compare_python, "{\"python\": \"/usr/bin/python\"}", "uses /usr/bin/python"},
};

TABLE_TEST(only_a_real_difference_gets_a_warning, differences)
{
    json_auto_t *node = node_with(differences[_i].fields);
    AUTO_FREE char *warning = differences[_i].compare(&ours, node);
    assert_says(warning, differences[_i].warning);
}
