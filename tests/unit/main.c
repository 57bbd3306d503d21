#include "base/file.h"
#include "base/text.h"
#include "tests/unit/unit.h"

#include <string.h>

static SRunner *runner;
static uint64_t state;

void unit_add(const TTest *test, int runs)
{
    static const char *file;
    static TCase *cases;
    /* A folder, a file, or FILE::TEST. */
    AUTO_FREE char *name = xformat("%s::%s", strstr(test->file, "tests/unit/"), test->name);
    if (getenv("UNIT_ONLY") && !starts_with(name, getenv("UNIT_ONLY")))
        return;
    if (!file || strcmp(file, test->file) != 0) {
        file = test->file;
        Suite *suite = suite_create(path_name(file));
        cases = tcase_create("all");
        tcase_set_timeout(cases, 120);
        suite_add_tcase(suite, cases);
        runner = runner ? runner : srunner_create(NULL);
        srunner_add_suite(runner, suite);
    }
    tcase_add_loop_test(cases, test, 0, runs);
}

void random_seed(unsigned seed)
{
    state = (seed + 1) * 0x9e3779b97f4a7c15U;
}

unsigned random_below(unsigned limit)
{
    state = (state * 6364136223846793005U) + 1442695040888963407U;
    return (unsigned)(state >> 33) % limit;
}

char *random_text(const char *const *pieces, size_t count, unsigned most)
{
    struct text text = {0};
    for (unsigned left = random_below(most + 1); left > 0; left--)
        text_printf(&text, "%s", pieces[random_below((unsigned)count)]);
    return text_take(&text);
}

int main(void)
{
    if (!runner) {
        fputs("no unit test matches\n", stderr);
        return 1;
    }
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
