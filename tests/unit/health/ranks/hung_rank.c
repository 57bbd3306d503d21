#include "health/ranks/blame.h"
#include "health/ranks/places.h"
#include "tests/unit/unit.h"

#define AT_SYNC "[{\"code\": \"if torch.isnan(loss):\"}]"
#define AT_BLOCKING_EVENT "[{\"file\": \"x/torch/cuda/streams.py\", \"function\": \"synchronize\"}]"
#define OWN_CODE "[{\"code\": \"save()\"}]"
#define BACKWARD "[{\"file\": \"x/torch/autograd/graph.py\"}]"
#define IN(name)                                                                                   \
    "[{\"file\": \"x/torch/distributed/distributed_c10d.py\", \"function\": \"" name "\"}]"
#define NCCL(counts) "{\"nccl\": {" counts "}}"
#define WORLD(count) NCCL("\"0\": " #count)
#define SUBGROUP(world, own) NCCL("\"0\": " #world ", \"a\": " #own)
#define GLOO(count) "{\"blocking\": {\"0\": " #count "}}"
#define GLOO_SENT(count) "{\"blocking\": {\"0\": " #count "}, \"pairs\": {\"1>2\": 1}}"
#define BOTH(nccl, gloo) "{\"nccl\": {\"0\": " #nccl "}, \"blocking\": {\"1\": " #gloo "}}"
#define PAIRS(pairs) "{\"nccl\": {\"0\": 1}, \"pairs\": {" pairs "}}"

enum { BUSY = 1, IDLE = 2, SILENT = 4, PYTHON = 8, IN_PYTHON = BUSY | PYTHON, RAISED = 16 };
enum { LEFT = 32, ASYNC_BARRIER = 64 };

struct situation {
    const char *counters, *stack;
    int state;
};

static const struct {
    struct situation ranks[3];
    enum hang_kind kind;
    int who;
    bool deadlock;
} cases[] = {
    {{{WORLD(8), AT_SYNC, BUSY}, {WORLD(7), BACKWARD, IDLE}, {WORLD(9), BACKWARD, BUSY}},
     HANG_AWAITED,
     1,
     true},
    /* It may be saving a checkpoint. */
    {{{WORLD(8), AT_SYNC, BUSY}, {WORLD(7), OWN_CODE, IN_PYTHON}, {WORLD(8), AT_SYNC, BUSY}},
     HANG_AWAITED,
     1,
     false},
    {{{WORLD(8), AT_SYNC, BUSY}, {WORLD(7), OWN_CODE, IN_PYTHON}, {WORLD(7), OWN_CODE, IDLE}},
     HANG_AWAITED,
     2,
     false},
    {{{WORLD(8), AT_SYNC, BUSY}, {WORLD(7), OWN_CODE, IDLE}, {WORLD(7), OWN_CODE, IDLE}},
     HANG_AWAITED,
     -1,
     true},
    {{{WORLD(8), AT_SYNC, BUSY}, {WORLD(8), AT_SYNC, BUSY}, {WORLD(8), OWN_CODE, IN_PYTHON}},
     HANG_SAME,
     -1,
     false},
    /* Only rank 0 reads the loss, so it is behind if a link is dead. */
    {{{WORLD(8), AT_SYNC, BUSY}, {WORLD(20), AT_SYNC, BUSY}, {WORLD(20), AT_SYNC, BUSY}},
     HANG_UNKNOWN,
     -1,
     false},
    {{{WORLD(8), AT_BLOCKING_EVENT, IDLE}, {WORLD(20), AT_SYNC, BUSY}, {WORLD(20), AT_SYNC, BUSY}},
     HANG_UNKNOWN,
     -1,
     false},
    /* Rank 1 is behind only because it waits for rank 2. */
    {{{NCCL("\"a\": 5"), AT_SYNC, BUSY},
      {NCCL("\"a\": 4, \"b\": 3"), OWN_CODE, IN_PYTHON},
      {NCCL("\"b\": 2"), OWN_CODE, IN_PYTHON}},
     HANG_AWAITED,
     2,
     false},
    {{{NCCL("\"a\": 5, \"b\": 2"), AT_SYNC, BUSY},
      {NCCL("\"a\": 4, \"b\": 3"), AT_SYNC, BUSY},
      {NCCL("\"a\": 5, \"b\": 2"), AT_SYNC, BUSY}},
     HANG_DIFFERENT,
     1,
     true},
    {{{NCCL("\"a\": 5, \"b\": 2"), AT_SYNC, BUSY},
      {NCCL("\"a\": 4, \"b\": 3"), AT_SYNC, BUSY},
      {NCCL("\"a\": 6, \"b\": 1"), AT_SYNC, BUSY}},
     HANG_DIFFERENT,
     -1,
     true},
    {{{WORLD(8), IN("barrier"), BUSY}, {WORLD(9), AT_SYNC, BUSY}, {WORLD(8), IN("barrier"), BUSY}},
     HANG_DIFFERENT,
     1,
     true},
    {{{PAIRS("\"0>1\": 4, \"1>0\": 4"), AT_SYNC, BUSY},
      {PAIRS("\"0>1\": 4, \"1>0\": 3, \"2>1\": 1"), OWN_CODE, IN_PYTHON},
      {PAIRS(""), OWN_CODE, IDLE}},
     HANG_AWAITED,
     2,
     true},
    /* The first stage has run out of batches. */
    {{{WORLD(2), IN("barrier"), BUSY},
      {PAIRS("\"0>1\": 1, \"1>2\": 1"), AT_SYNC, BUSY},
      {PAIRS("\"1>2\": 1"), AT_SYNC, BUSY}},
     HANG_DIFFERENT,
     0,
     true},
    /* A rank may hold the GIL while it waits. */
    {{{WORLD(8), AT_SYNC, SILENT | BUSY}, {WORLD(7), OWN_CODE, IDLE}, {WORLD(8), AT_SYNC, BUSY}},
     HANG_AWAITED,
     1,
     true},
    {{{WORLD(3), AT_SYNC, SILENT | BUSY}, {WORLD(7), OWN_CODE, IDLE}, {WORLD(8), AT_SYNC, BUSY}},
     HANG_AWAITED,
     1,
     false},
    {{{WORLD(3), OWN_CODE, SILENT | IDLE},
      {WORLD(7), OWN_CODE, IN_PYTHON},
      {WORLD(8), AT_SYNC, BUSY}},
     HANG_AWAITED,
     0,
     false},
    {{{WORLD(3), OWN_CODE, SILENT | IDLE}, {WORLD(8), AT_SYNC, BUSY}, {WORLD(8), AT_SYNC, BUSY}},
     HANG_AWAITED,
     0,
     true},
    {{{GLOO(8), BACKWARD, IDLE}, {GLOO(7), BACKWARD, IDLE}, {GLOO(8), BACKWARD, IDLE}},
     HANG_AWAITED,
     1,
     true},
    {{{GLOO(8), IN("all_reduce"), IDLE},
      {GLOO(8), IN("all_reduce"), IDLE},
      {GLOO(8), IN("all_reduce"), IDLE}},
     HANG_SAME,
     -1,
     false},
    {{{GLOO(8), IN("recv"), IDLE}, {GLOO(8), IN("barrier"), IDLE}, {GLOO(8), IN("barrier"), IDLE}},
     HANG_UNKNOWN,
     -1,
     false},
    {{{GLOO(8), OWN_CODE, IDLE}, {GLOO(8), OWN_CODE, IDLE}, {GLOO(8), OWN_CODE, IDLE}},
     HANG_UNKNOWN,
     -1,
     false},
};

static void set_up(struct rank *rank, int number, const struct situation *situation)
{
    AUTO_FREE char *text = xformat("{\"group\": {\"rank\": %d}, \"beat\": %s, \"stack\": %s}",
                                   number, situation->counters, situation->stack);
    json_auto_t *message = json_loads(text, 0, NULL);
    rank_init(rank, number);
    rank_note(rank, message, 1, 1);
    json_object_del(message, "group");
    json_object_set(message, "left", json_boolean(situation->state & LEFT));
    json_object_set(message, "async_barrier", json_boolean(situation->state & ASYNC_BARRIER));
    rank_note(rank, message, 1, 1000); /* it has been there for long */
    rank->load.busy = rank->load.computes = situation->state & BUSY;
    rank->load.sleeps = situation->state & IDLE;
    rank->hook.runs_python = situation->state & PYTHON;
    rank->sample.silent = situation->state & SILENT;
    rank->load.idle = situation->state & IDLE ? SECONDS_IDLE : 0;
    rank->hook.propagating = situation->state & RAISED;
    rank->hook.handling = rank->hook.propagating ? json_object() : NULL;
}

TABLE_TEST(a_rank_is_named_only_on_evidence, cases)
{
    struct rank ranks[3];
    for (int i = 0; i < 3; i++)
        set_up(&ranks[i], i, &cases[_i].ranks[i]);
    struct evidence all = evidence_of((struct rank_list){ranks, ranks + 3}, MOMENT_NOW);
    struct hang hang = hang_find(&all);
    ck_assert_int_eq(hang.kind, cases[_i].kind);
    ck_assert_int_eq(hang.who ? hang.who->number : -1, cases[_i].who);
    ck_assert_int_eq(hang.deadlock, cases[_i].deadlock);
    for (int i = 0; i < 3; i++)
        rank_free(&ranks[i]);
}

#define DESTROY IN("destroy_process_group")

static const struct {
    struct situation ranks[3];
    bool has_failed;
} clean_ups[] = {
    {{{WORLD(7), DESTROY, RAISED}, {WORLD(8), AT_SYNC, BUSY}, {WORLD(9), AT_SYNC, BUSY}}, true},
    {{{WORLD(8), IN("barrier"), RAISED}, {WORLD(8), AT_SYNC, BUSY}, {WORLD(8), AT_SYNC, BUSY}},
     true},
    {{{WORLD(8), IN("barrier"), RAISED},
      {WORLD(7), DESTROY, IDLE | LEFT},
      {WORLD(7), DESTROY, IDLE | LEFT}},
     true},
    {{{GLOO(8), IN("barrier"), RAISED}, {GLOO(8), BACKWARD, IDLE}, {GLOO(8), BACKWARD, IDLE}},
     true},
    {{{WORLD(8), IN("barrier"), RAISED}, {WORLD(8), AT_SYNC, BUSY}, {WORLD(20), AT_SYNC, BUSY}},
     true},
    /* A peer saves a checkpoint. */
    {{{WORLD(7), DESTROY, RAISED}, {WORLD(7), OWN_CODE, IN_PYTHON}, {WORLD(8), AT_SYNC, BUSY}},
     false},
    /* The peers may yet come. */
    {{{WORLD(2), IN("barrier"), RAISED},
      {PAIRS("\"0>1\": 1"), AT_SYNC, BUSY},
      {WORLD(2), IN("barrier"), IDLE}},
     false},
    {{{WORLD(7), DESTROY, RAISED}, {WORLD(7), AT_SYNC, BUSY}, {WORLD(7), DESTROY, IDLE}}, false},
    {{{WORLD(8), IN("barrier"), RAISED},
      {WORLD(7), AT_SYNC, BUSY},
      {WORLD(8), IN("barrier"), IDLE}},
     false},
    {{{GLOO(8), IN("barrier"), RAISED}, {GLOO(7), BACKWARD, BUSY}, {GLOO(7), OWN_CODE, IDLE}},
     false},
    {{{WORLD(8), IN("barrier"), RAISED},
      {WORLD(8), IN("barrier"), IDLE},
      {WORLD(8), IN("barrier"), IDLE}},
     false},
    /* A peer is ahead by an asynchronous call, and waits for its own kernels before the barrier. */
    {{{NCCL("\"0\": 2, \"a\": 4"), IN("barrier"), RAISED},
      {NCCL("\"0\": 1, \"a\": 5"), AT_SYNC, BUSY},
      {NCCL("\"0\": 2, \"a\": 4"), IN("barrier"), BUSY}},
     false},
    /* The same, with the barrier on gloo. */
    {{{BOTH(4, 2), IN("barrier"), RAISED},
      {BOTH(5, 1), AT_SYNC, BUSY},
      {BOTH(4, 2), IN("barrier"), IDLE}},
     false},
    /* But one that is blocked inside that call cannot come. */
    {{{BOTH(4, 2), IN("barrier"), RAISED},
      {BOTH(5, 1), IN("all_reduce"), BUSY},
      {BOTH(4, 2), IN("barrier"), IDLE}},
     true},
    /* gloo has counted the peers' transfer, after which they will come to the barrier. */
    {{{GLOO(8), IN("barrier"), RAISED},
      {GLOO_SENT(8), IN("send"), BUSY},
      {GLOO_SENT(8), IN("recv"), BUSY}},
     false},
    /* A peer has launched the barrier asynchronously, behind a long kernel. */
    {{{WORLD(8), IN("barrier"), RAISED},
      {WORLD(8), AT_SYNC, BUSY | ASYNC_BARRIER},
      {WORLD(8), IN("barrier"), BUSY}},
     false},
    /* The barrier of a subgroup is slow, whatever a rank outside that group waits for. */
    {{{SUBGROUP(7, 3), IN("barrier"), RAISED},
      {SUBGROUP(7, 3), IN("barrier"), BUSY},
      {WORLD(7), AT_SYNC, BUSY}},
     false},
    {{{SUBGROUP(7, 3), IN("barrier"), RAISED},
      {SUBGROUP(7, 3), IN("barrier"), RAISED},
      {WORLD(8), IN("all_reduce"), BUSY}},
     false},
    {{{SUBGROUP(7, 3), IN("barrier"), RAISED},
      {SUBGROUP(7, 3), IN("barrier"), BUSY},
      {WORLD(7), DESTROY, IDLE | LEFT}},
     false},
    /* Rank 1 comes to that barrier after a call with rank 2, whose GPU is slow. */
    {{{SUBGROUP(7, 3), IN("barrier"), RAISED},
      {NCCL("\"0\": 7, \"a\": 2, \"b\": 5"), IN("all_gather_object"), BUSY},
      {NCCL("\"0\": 7, \"b\": 4"), AT_SYNC, BUSY}},
     false},
    /* The peers destroy a subgroup on their way to the barrier. */
    {{{WORLD(8), IN("barrier"), RAISED}, {WORLD(7), DESTROY, IDLE}, {WORLD(7), DESTROY, IDLE}},
     false},
    /* Whichever group the barrier is in, it has met another call. */
    {{{SUBGROUP(8, 3), IN("barrier"), RAISED},
      {SUBGROUP(8, 3), AT_SYNC, BUSY},
      {WORLD(8), AT_SYNC, BUSY}},
     true},
    /* A whole subgroup has failed, and destroys the world group. */
    {{{SUBGROUP(7, 3), DESTROY, RAISED | LEFT},
      {SUBGROUP(7, 3), DESTROY, RAISED | LEFT},
      {WORLD(8), AT_SYNC, BUSY}},
     true},
};

TABLE_TEST(a_propagating_error_is_a_failure_only_if_all_peers_wait_elsewhere, clean_ups)
{
    struct rank ranks[3];
    for (int i = 0; i < 3; i++)
        set_up(&ranks[i], i, &clean_ups[_i].ranks[i]);
    struct evidence all = evidence_of((struct rank_list){ranks, ranks + 3}, MOMENT_NOW);
    ck_assert_ptr_eq(hang_find_failed(&all), clean_ups[_i].has_failed ? ranks : NULL);
    for (int i = 0; i < 3; i++)
        rank_free(&ranks[i]);
}

static const struct {
    const char *kind;
    int elements;
    const char *words;
} calls[] = {{"all_reduce", 8, ""},
             {"all_reduce", 9, "different sizes"},
             {"broadcast", 8, "different collectives"}};

TABLE_TEST(the_flight_recorder_singles_out_the_rank_that_differs, calls)
{
    struct rank ranks[3];
    for (int i = 0; i < 3; i++) {
        rank_init(&ranks[i], i);
        int elements = i == 1 ? calls[_i].elements : 8;
        ranks[i].recorded =
            json_pack("{s{s{ss si ss} s{ss si}}}", "collectives", "a", "kind",
                      i == 1 ? calls[_i].kind : "all_reduce", "elements", elements, "sizes",
                      make_label("[%d]", elements).text, "b", "kind", "all_to_all", "elements", i);
    }
    AUTO_TEXT struct text text = {0};
    struct evidence all = evidence_of((struct rank_list){ranks, ranks + 3}, MOMENT_NOW);
    const struct rank *odd = places_add_advice(&text, &all, "");
    ck_assert_int_eq(text.length > 0, *calls[_i].words != 0);
    ck_assert_ptr_nonnull(strstr(text_get(&text), calls[_i].words));
    ck_assert_ptr_eq(odd, *calls[_i].words ? &ranks[1] : NULL);
    for (int i = 0; i < 3; i++)
        rank_free(&ranks[i]);
}

/* Rank 1 has made 25 steps. */
static const struct {
    struct situation ranks[2];
    int steps_of_rank_0;
    const char *words;
} loops[] = {
    {{{GLOO(8), BACKWARD, IDLE}, {GLOO(7), DESTROY, IDLE | LEFT}},
     25,
     "\nrank 1 left the loop after 25 steps, and rank 0 wants another"},
    {{{WORLD(8), AT_SYNC, BUSY}, {WORLD(7), DESTROY, IDLE | LEFT}},
     26,
     "\nrank 1 left the loop after 25 steps, and rank 0 wants another"},
    {{{GLOO(8), BACKWARD, IDLE}, {GLOO(8), IN("barrier"), IDLE}},
     25,
     "\nrank 1 went to barrier after 25 steps, and rank 0 wants another"},
    /* It may be saving a checkpoint. */
    {{{GLOO(8), BACKWARD, IDLE}, {GLOO(7), OWN_CODE, IDLE}}, 25, ""},
    /* Rank 0 has gone on alone, and needs nothing of rank 1. */
    {{{WORLD(8), AT_SYNC, BUSY}, {WORLD(8), DESTROY, IDLE | LEFT}}, 99, ""},
    /* Rank 0 evaluates once more. */
    {{{GLOO(8), IN("all_reduce"), IDLE}, {GLOO(7), DESTROY, IDLE | LEFT}}, 25, ""},
    {{{GLOO(8), BACKWARD, IDLE}, {GLOO(8), IN("barrier"), RAISED}}, 25, ""},
};

TABLE_TEST(a_rank_with_fewer_batches_is_told_from_one_that_is_busy_or_has_failed, loops)
{
    struct rank ranks[2];
    for (int i = 0; i < 2; i++) {
        set_up(&ranks[i], i, &loops[_i].ranks[i]);
        ranks[i].hook.work.steps = i ? 25 : loops[_i].steps_of_rank_0;
    }
    AUTO_TEXT struct text text = {0};
    struct evidence all = evidence_of((struct rank_list){ranks, ranks + 2}, MOMENT_NOW);
    places_add_uneven_steps(&text, &all, hang_find(&all).kind == HANG_DIFFERENT);
    ck_assert_str_eq(text_get(&text), loops[_i].words);
    for (int i = 0; i < 2; i++)
        rank_free(&ranks[i]);
}

TEST(the_last_step_count_of_a_silent_rank_is_not_given_as_exact)
{
    struct rank rank;
    set_up(&rank, 0, &(struct situation){WORLD(8), OWN_CODE, SILENT | IDLE});
    rank.hook.work.steps = 25;
    AUTO_TEXT struct text text = {0};
    struct evidence all = evidence_of((struct rank_list){&rank, &rank + 1}, MOMENT_NOW);
    places_describe(&text, &all, NULL);
    ck_assert_ptr_nonnull(strstr(text.data, ", after at least 25 steps"));
    rank_free(&rank);
}

#define OWN(name) "train.py " name ","
#define OF(file, name) "/site-packages/" file " " name ","
#define IN_TRAINER                                                                                 \
    OF("transformers/trainer.py", "train")                                                         \
    OF("transformers/trainer.py", "_inner_training_loop")                                          \
    OF("transformers/trainer.py", "training_step") OF("accelerate/accelerator.py", "backward")
#define IN_BACKWARD OF("torch/_tensor.py", "backward") OF("torch/autograd/graph.py", "_engine_run")

static const char *const stacks[][2] = {
    {OWN("main") IN_BACKWARD, "main"},
    {OWN("main") OF("torch/nn/modules/linear.py", "forward"), "main forward"},
    {OWN("main") IN_TRAINER IN_BACKWARD, "main _inner_training_loop training_step"},
    {OF("app/cli.py", "main") OF("torch/nn/modules/module.py", "_call_impl") IN_BACKWARD,
     "main _engine_run"},
};

TABLE_TEST(a_stack_shows_the_users_frames_and_the_trainers_loop, stacks)
{
    json_auto_t *frames = json_array();
    AUTO_STRV struct strv words = strv_split(stacks[_i][0], " ,");
    for (size_t i = 0; i < words.count; i += 2)
        json_array_append_new(
            frames, json_pack("{ss ss}", "file", words.items[i], "function", words.items[i + 1]));
    AUTO_TEXT struct text text = {0};
    AUTO_TEXT struct text names = {0};
    stack_describe(&text, frames, 4);
    AUTO_STRV struct strv lines = strv_split(text.data, "\n");
    FOR_EACH (line, lines)
        text_item(&names, " ", "%s", strrchr(*line, ' ') + 1);
    ck_assert_str_eq(names.data, stacks[_i][1]);
}
