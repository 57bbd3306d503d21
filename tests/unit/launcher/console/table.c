#include "launcher/console/table.h"
#include "tests/unit/unit.h"

TEST(a_table_lines_up_wide_characters_and_cuts_only_its_last_column)
{
    static const char *const cells[] = {"名前", "a\nb", "x", "0123456789012345678901234567890123"};
    AUTO_TABLE struct table table = {.columns = 2};
    for (size_t i = 0; i < COUNT_OF(cells); i++)
        table_add(&table, "%s", cells[i]);
    AUTO_TEXT struct text text = {0};
    table_print(&text, &table, 36);
    ck_assert_str_eq(text.data, "名前  a b\nx     012345678901234567890123456...\n");
}
