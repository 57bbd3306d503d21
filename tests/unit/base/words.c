#include "base/words.h"

#include "tests/unit/unit.h"

static const struct {
    const char *text, *words; /* each in brackets; NULL if it is refused */
} texts[] = {
    {"", ""},
    {" --resume\t\nlast.ckpt\r", "[--resume][last.ckpt]"},
    {"-o 'Proxy a \\\"b' '' x\"y z\"w", "[-o][Proxy a \\\"b][][xy zw]"},
    {"a\\ b \\'c \"\\\"\\$\\d\" e\\", "[a b]['c][\"$\\d][e\\]"},
    {"$HOME ${local_rank} * `id` $(id) ; | #", "[$HOME][${local_rank}][*][`id`][$(id)][;][|][#]"},
    {"~/a '~/a' ~a b=~/a", "[/home/ann/a][~/a][~a][b=~/a]"},
    {"it's", NULL},
    {"\"a\\\"", NULL},
};

TABLE_TEST(words_are_split_as_by_a_shell_and_not_expanded, texts)
{
    AUTO_STRV struct strv words;
    ck_assert(words_split(&words, texts[_i].text, "/home/ann") == (texts[_i].words != NULL));
    AUTO_TEXT struct text all = {0};
    for (char **word = words.items; *word; word++)
        text_printf(&all, "[%s]", *word);
    ck_assert_str_eq(text_get(&all), texts[_i].words ? texts[_i].words : text_get(&all));
}
