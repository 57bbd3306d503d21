#include "launcher/config/gpu_syntax.h"

#include "base/parse.h"
#include "base/text.h"

#define DIGITS "0123456789"

struct strv gpu_list_split(const char *typed)
{
    AUTO_FREE char *clean = parse_clean(typed);
    AUTO_TEXT struct text tight = {0};
    /* "0 - 3" and "cuda: 1" are one item each, but "0 -1" is two. */
    for (const char *c = clean; *c; c++) {
        bool after_mark = tight.length && strchr("-:", tight.data[tight.length - 1]);
        if (*c != ' ' || !(after_mark || starts_with(c + strspn(c, " "), "- ")))
            text_add(&tight, c, 1);
    }
    return strv_split(text_get(&tight), ",; \t\r\n[](){}'\"");
}

static bool skip_word(const char **at, const char *word)
{
    bool found = strncasecmp(*at, word, strlen(word)) == 0;
    *at += found ? strlen(word) : 0;
    return found;
}

static bool scan_index(const char **at, long *index)
{
    if (!skip_word(at, "cuda:") && !skip_word(at, "gpu:"))
        skip_word(at, "gpu");
    size_t digits = strspn(*at, DIGITS);
    *index = strtol(*at, NULL, 10);
    *at += digits;
    return digits > 0 && digits < 8;
}

bool gpu_item_is_range(const char *item, long *first, long *last)
{
    if (!scan_index(&item, first))
        return false;
    *last = *first;
    return (!skip_word(&item, "-") || scan_index(&item, last)) && !*item;
}

/* PyTorch prints a UUID without its "GPU-". */
bool gpu_item_is_uuid(const char *item)
{
    bool prefixed = skip_word(&item, "GPU-") || skip_word(&item, "MIG-");
    return (prefixed ? *item != '\0' : strspn(item, HEX_DIGITS) == 8) &&
           !item[strspn(item, HEX_DIGITS "-")];
}

bool gpu_list_continues(const char *word)
{
    AUTO_STRV struct strv items = gpu_list_split(word);
    long first;
    long last;
    for (size_t i = 0; i < items.count; i++)
        if (!gpu_item_is_range(items.items[i], &first, &last) &&
            !gpu_item_is_uuid(items.items[i]) && strcmp(items.items[i], "-") != 0)
            return false;
    /* A module may be called gpu0 or deadbeef. */
    return *word && (!isalpha((unsigned char)*word) || strpbrk(word, ":,-"));
}
