#include "base/channel.h"
#include "tests/unit/unit.h"

static const char *const awkward[] = {
    "a",        " ",    "'",        "\"",           "\\",       "\n", "\r", "\x1b[2J", "\x7f",
    "\xc2\x9b", "\xff", "\xc0\x80", "\xed\xa0\x80", "\xe4\xb8", "训", "😀", "%s"};

TEST(any_bytes_become_json_and_harmless_terminal_text)
{
    FOR_SEEDS (5000) {
        AUTO_FREE char *raw = random_text(awkward, COUNT_OF(awkward), 8);
        json_auto_t *value = encode_text(raw);
        ck_assert_msg(json_is_string(value), "seed %u", seed);
        AUTO_FREE char *shown = printable(raw);
        json_auto_t *valid = json_string(shown);
        ck_assert_msg(valid && !strpbrk(shown, "\x1b\r\x7f") && !strstr(shown, "\xc2\x9b"),
                      "seed %u", seed);
    }
}

TEST(good_text_is_left_alone)
{
    AUTO_FREE char *shown = printable("训练 😀\n");
    ck_assert_str_eq(shown, "训练 😀\n");
}

static const char *const quoted[][2] = {
    {"a/b.py", "a/b.py"}, {"", "''"}, {"a b$c", "'a b$c'"}, {"it's\n", "$'it\\x27s\\x0a'"}};

TABLE_TEST(shell_words, quoted)
{
    AUTO_TEXT struct text word = {0};
    text_add_quoted(&word, quoted[_i][0]);
    ck_assert_str_eq(word.data, quoted[_i][1]);
}

TEST(numbers_sizes_and_tails)
{
    AUTO_TEXT struct text list = {0};
    text_add_list(&list, NULL, &(struct numbers){(int[]){0, 1, 2, 3, 7, 9, 10, 5}, 8});
    ck_assert_str_eq(list.data, "0-3,7,9,10,5");
    ASSERT_LABEL(show_size(256 << 20), "256 MiB");
    ASSERT_LABEL(show_size(1536), "1.5 KiB");
    ASSERT_LABEL(show_duration(600), "10 min");
    ck_assert_str_eq(last_lines("a\nb\nc\n", 2), "b\nc\n");
}

TEST(a_channel_passes_over_bad_and_overlong_lines)
{
    struct channel channel = {.fd = -1};
    text_printf(&channel.unread, "nonsense\n[1]\n%*s", (int)CHANNEL_LINE_MAX + 100, "");
    ck_assert_ptr_null(channel_next(&channel));
    ck_assert_uint_eq(channel.unread.length, CHANNEL_LINE_MAX + 1);
    text_printf(&channel.unread, "{\"tail\":1}\n{\"good\":2}\n{\"half");
    json_auto_t *message = channel_next(&channel);
    ck_assert_int_eq(field_int(message, "good"), 2);
    ck_assert_ptr_null(channel_next(&channel));
    channel_close(&channel);
}

TEST(a_list_of_words_matches_whole_words_beginnings_and_endings)
{
    static const char words[] = "less NCCL_* *.log";
    ck_assert(is_one_of("less", words) && is_one_of("NCCL_", words) && is_one_of("NCCL_X", words));
    ck_assert(is_one_of("a.log", words) && is_one_of(".log", words));
    ck_assert(!is_one_of("les", words) && !is_one_of("lesser", words) && !is_one_of("log", words));
    ck_assert(!is_one_of("", words) && !is_one_of(NULL, words) && !is_one_of("", "a  b "));
}

TEST(a_text_may_contain_any_of_several_parts)
{
    ck_assert(contains_any("isend", "send|recv") && contains_any("recv_object", "send|recv"));
    ck_assert(!contains_any("barrier", "send|recv") && !contains_any(NULL, "send|recv"));
}

TEST(a_text_may_be_set_to_a_part_of_itself)
{
    AUTO_FREE char *text = xstrdup("--name");
    set_text(&text, after_prefix(text, "--"));
    ck_assert_str_eq(text, "name");
    set_text(&text, after_prefix(text, "--"));
    ck_assert(!has_text(text) && same_text(text, NULL) && !same_text(text, ""));
}

TEST(a_buffer_may_begin_with_a_zero_byte)
{
    AUTO_TEXT struct text bytes = {0};
    text_add(&bytes, "\0a", 2);
    ck_assert(text_get(&bytes)[1] == 'a');
}
