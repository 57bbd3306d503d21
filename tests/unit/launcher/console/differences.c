#include "launcher/console/table.h"

#include "tests/unit/unit.h"

#define SWEEP "tools/job.py --config configs/resnet/resnet50_8xb32_in1k"

static const struct {
    size_t columns;
    const char *commands[4], *shown[4];
} lists[] = {
    {30, {"a.py --lr 1", "a.py --lr 2"}, {"a.py --lr 1", "a.py --lr 2"}},
    {30, {SWEEP ".py --seed 1 --amp", SWEEP ".py --seed 2 --amp"}, {"--seed 1", "--seed 2"}},
    {12, {SWEEP ".py --a 1 --b 2", SWEEP ".py --a 1 --b 1"}, {"--b 2", "--b 1"}},
    {25, {SWEEP "_lr1_cos.py", SWEEP "_lr2_cos.py"}, {"...lr1", "...lr2"}},
    {20, {"/home/ann/detector/tools/train.py --amp"}, {"train.py --amp"}},
    {20, {SWEEP ".py", SWEEP ".py"}, {"job.py --config...", "job.py --config..."}},
    /* Among other scripts, a row keeps its own if there is room. */
    {24,
     {SWEEP ".py --lr 1", SWEEP ".py --lr 2", "b.py"},
     {"job.py ... --lr 1", "job.py ... --lr 2", "b.py"}},
    {11, {"sh -c exit_1", "sh -c exit_2", "b.py"}, {"sh ...1", "sh ...2", "b.py"}},
    {7, {SWEEP ".py --lr 1", SWEEP ".py --lr 2", "b.py"}, {"--lr 1", "--lr 2", "b.py"}},
    /* An older job of the same script must not hide what a sweep varies. */
    {16,
     {SWEEP ".py --lr 0.1", SWEEP ".py --lr 0.003", "tools/job.py"},
     {"--lr 0.1", "--lr 0.003", "tools/job.py"}},
};

static void add(struct differences *differences, const char *command)
{
    AUTO_STRV struct strv words = strv_split(command, " ");
    differences_add_command(differences, &words);
}

TABLE_TEST(what_differs_is_shown, lists)
{
    AUTO_DIFFERENCES struct differences differences = {0};
    for (size_t i = 0; lists[_i].commands[i]; i++)
        add(&differences, lists[_i].commands[i]);
    for (size_t i = 0; i < differences.count; i++) {
        AUTO_FREE char *shown = differences_fit(&differences, i, lists[_i].columns);
        ck_assert_str_eq(shown, lists[_i].shown[i]);
    }
}

TEST(the_rows_of_any_sweep_fit_and_differ)
{
    static const char *const forms[] = {
        SWEEP "_depth%u.py --work-dir runs/today --seed %u",
        "experiments/number_%u/of_this_week/train.py --launcher pytorch seed=%u",
        "train.py "
        "--name=\xe5\x9f\xba\xe7\xba\xbf%"
        "u\xe5\x9f\xba\xe7\xba\xbf\xe5\x9f\xba\xe7\xba\xbf\xe5\x9f\xba\xe7\xba\xbf%u",
    };
    FOR_SEEDS (200) {
        AUTO_DIFFERENCES struct differences differences = {0};
        AUTO_STRV struct strv rows = {0};
        const char *form = RANDOM_ITEM(forms);
        size_t columns = 20 + random_below(40);
        for (unsigned i = 0; i < 9; i++) {
            AUTO_FREE char *command = xstrdup(form);
            for (unsigned digits = i; strstr(command, "%u"); digits /= 3)
                memcpy(strstr(command, "%u"), (char[]){'0', (char)('0' + (digits % 3))}, 2);
            add(&differences, command);
        }
        for (size_t i = 0; i < differences.count; i++) {
            AUTO_FREE char *shown = differences_fit(&differences, i, columns);
            ck_assert_msg(line_columns(shown) <= columns && !strv_has(&rows, shown), "%zu: %s",
                          columns, shown);
            strv_add(&rows, shown);
        }
    }
}
