#include "rendezvous/slurm_hostlist.h"

#define LONGEST_NAME 255

static bool scan_number(const char **at, long *number, int *width)
{
    *width = (int)strspn(*at, "0123456789");
    *number = strtol(*at, NULL, 10);
    *at += *width;
    return *width > 0 && *width < 10;
}

/* Reads from after a "[" to after its "]". */
static bool scan_ranges(const char **at, size_t most, struct strv *numbers)
{
    do {
        long first;
        int width;
        if (!scan_number(at, &first, &width))
            return false;
        long last = first;
        if (**at == '-' && (++*at, !scan_number(at, &last, &(int){0})))
            return false;
        if (last < first || numbers->count + (size_t)(last - first) >= most || !**at)
            return false;
        for (long number = first; number <= last; number++)
            strv_addf(numbers, "%0*ld", width, number);
    } while (*(*at)++ == ',');
    return (*at)[-1] == ']';
}

static bool extend(struct strv *stems, const struct strv *endings, size_t most)
{
    AUTO_STRV struct strv old = *stems;
    *stems = (struct strv){0};
    if (old.count * endings->count > most)
        return false;
    for (size_t i = 0; i < old.count; i++) {
        for (size_t j = 0; j < endings->count; j++) {
            if (strlen(old.items[i]) + strlen(endings->items[j]) > LONGEST_NAME)
                return false;
            strv_addf(stems, "%s%s", old.items[i], endings->items[j]);
        }
    }
    return true;
}

static bool scan_item(const char **at, size_t most, struct strv *names)
{
    AUTO_STRV struct strv stems = {0};
    strv_add(&stems, "");
    while (**at && **at != ',') {
        AUTO_STRV struct strv endings = {0};
        size_t plain = strcspn(*at, ",[]");
        if (plain)
            strv_addf(&endings, "%.*s", (int)plain, *at);
        *at += plain;
        if (!plain && (*(*at)++ != '[' || !scan_ranges(at, most, &endings)))
            return false;
        if (!extend(&stems, &endings, most - names->count))
            return false;
    }
    for (size_t i = 0; i < stems.count; i++)
        if (*stems.items[i])
            strv_add(names, stems.items[i]);
    return true;
}

bool hostlist_expand(const char *list, size_t most, struct strv *names)
{
    for (; *list; list += *list == ',')
        if (!scan_item(&list, most, names))
            return false;
    return names->count > 0;
}
