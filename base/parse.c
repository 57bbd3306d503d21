#include "base/parse.h"

#include "base/pattern.h"

#define LONGEST_DURATION 1e9 /* 31 years: more is a mistake, and overflows timers */

/* Returns the ASCII equivalent of a character, 0 to drop it, or -1 if it has none. */
static int ascii_equivalent(uint32_t c)
{
    static const struct {
        uint32_t first, last;
        int ascii;
    } ranges[] = {
        {0xa0, 0xa0, ' '},      {0x2000, 0x200a, ' '}, {0x200b, 0x200f, 0},   {0x2010, 0x2015, '-'},
        {0x2018, 0x2019, '\''}, {0x201c, 0x201d, '"'}, {0x202f, 0x202f, ' '}, {0x2212, 0x2212, '-'},
        {0x3000, 0x3000, ' '},  {0x3001, 0x3001, ','}, {0x3010, 0x3010, '['}, {0x3011, 0x3011, ']'},
        {0xfeff, 0xfeff, 0},
    };
    if (c >= 0xff01 && c <= 0xff5e) /* full-width forms */
        return (int)(c - 0xfee0);
    FOR_ARRAY (range, ranges, COUNT_OF(ranges))
        if (c >= range->first && c <= range->last)
            return range->ascii;
    return -1;
}

char *parse_clean(const char *typed)
{
    AUTO_TEXT struct text clean = {0};
    while (has_text(typed)) {
        uint32_t character;
        size_t length = utf8_decode(typed, &character);
        int ascii = length ? ascii_equivalent(character) : -1;
        length = MAX(length, 1);
        if (ascii < 0)
            text_add(&clean, typed, length);
        else if (ascii > 0)
            text_printf(&clean, "%c", ascii);
        typed += length;
    }
    const char *start = text_get(&clean);
    const char *end = start + clean.length;
    while (start < end) {
        if (isspace((unsigned char)*start)) {
            start++;
        } else if (isspace((unsigned char)end[-1])) {
            end--;
        } else if (end - start >= 2 && strchr("'\"", *start) && end[-1] == *start) {
            start++;
            end--;
        } else {
            break;
        }
    }
    return xstrndup(start, (size_t)(end - start));
}

bool parse_int(const char *typed, int min, int max, int *value)
{
    AUTO_FREE char *clean = parse_clean(typed);
    char *end;
    errno = 0;
    long number = strtol(clean, &end, 10);
    bool is_number = !errno && end != clean && !*end;
    if (!is_number || number < min || number > max)
        return false;
    *value = (int)number;
    return true;
}

/* strtod alone would also take signs, hexadecimal, "inf" and "nan". */
static bool scan_number(const char **at, double *value)
{
    if (!strspn(*at, DIGITS ".") || strncasecmp(*at, "0x", 2) == 0)
        return false;
    char *end;
    errno = 0;
    *value = strtod(*at, &end);
    bool read = end != *at && !errno && *end != '.';
    *at = end;
    return read;
}

bool parse_number(const char *typed, double *value)
{
    AUTO_FREE char *clean = parse_clean(typed);
    const char *at = clean;
    return scan_number(&at, value) && !*at;
}

/* MM:SS is refused: people mean hours and minutes by it as often as minutes and seconds. */
static bool scan_clock(const char *clock, double *seconds)
{
    static const double units[] = {1, 60, 3600, 86400};
    if (!pattern_matches(clock, "([0-9]+-)?[0-9]+:[0-5]?[0-9]:[0-5]?[0-9](\\.[0-9]*)?$"))
        return false;
    AUTO_STRV struct strv parts = strv_split(clock, "-:");
    *seconds = 0;
    for (size_t i = 0; i < parts.count; i++)
        *seconds += strtod(parts.items[i], NULL) * units[parts.count - 1 - i];
    return true;
}

/* A unit may be abbreviated, and then the first row that matches wins. */
static const struct unit {
    const char *name;
    double seconds;
} time_units[] = {{"seconds", 1},  {"secs", 1},   {"minutes", 60}, {"mins", 60}, {"ms", 0.001},
                  {"hours", 3600}, {"hrs", 3600}, {"days", 86400}, {0}};

static bool scan_units(const char *at, double *seconds)
{
    double previous = LONGEST_DURATION;
    *seconds = 0;
    do {
        double count;
        if (!scan_number(&at, &count))
            return false;
        at += strspn(at, " ");
        size_t length = strcspn(at, DIGITS ". ");
        const struct unit *unit = time_units;
        while (unit->name && strncasecmp(at, unit->name, length) != 0)
            unit++;
        if (!length || !unit->name || unit->seconds >= previous)
            return false;
        previous = unit->seconds;
        *seconds += count * unit->seconds;
        at += length + strspn(at + length, " ");
    } while (*at);
    return true;
}

bool parse_duration(const char *typed, double *seconds)
{
    AUTO_FREE char *clean = parse_clean(typed);
    double value;
    bool parsed =
        parse_number(clean, &value) || scan_clock(clean, &value) || scan_units(clean, &value);
    if (!parsed || value > LONGEST_DURATION)
        return false;
    *seconds = value;
    return true;
}

bool parse_size(const char *typed, int64_t *bytes)
{
    static const char units[] = " KMGT";
    AUTO_FREE char *clean = parse_clean(typed);
    const char *at = clean;
    double value;
    if (!scan_number(&at, &value))
        return false;
    const char *unit = pattern_match(at, " *([KMGT])i?B?$").start;
    if (!unit)
        return false;
    value *= pow(1024, (double)(strchr(units, toupper((unsigned char)*unit)) - units));
    if (value > 1e18)
        return false;
    *bytes = (int64_t)value;
    return true;
}

bool parse_bool(const char *typed, bool *value)
{
    AUTO_FREE char *clean = parse_clean(typed);
    bool is_true = pattern_matches(clean, "(1|true|yes|on)$");
    if (!is_true && !pattern_matches(clean, "(0|false|no|off)$"))
        return false;
    *value = is_true;
    return true;
}

size_t parse_distance(const char *a, const char *b)
{
    size_t columns = strlen(b) + 1;
    AUTO_FREE size_t *row = xcalloc(columns, sizeof *row);
    for (size_t j = 0; j < columns; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j < columns; j++) {
            size_t replace =
                diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
            size_t skip = MIN(row[j], row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = MIN(replace, skip);
        }
    }
    return row[columns - 1];
}

const char *parse_nearest(const char *typed, const char *const *candidates)
{
    const char *nearest = NULL;
    size_t best = (strlen(typed) / 3) + 2;
    for (; *candidates; candidates++) {
        size_t distance = parse_distance(typed, *candidates);
        if (distance > 2 && strlen(typed) >= 3 && strcasestr(*candidates, typed))
            distance = 2;
        if (distance < best) {
            best = distance;
            nearest = *candidates;
        }
    }
    return nearest;
}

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

#define GPU_NUMBER "(cuda:|gpu:?)?([0-9]{1,7})"

bool gpu_item_is_range(const char *item, long *first, long *last)
{
    const char *last_number = pattern_match(item, GPU_NUMBER "(-" GPU_NUMBER ")?$").start;
    if (!last_number)
        return false;
    *first = strtol(item + strcspn(item, DIGITS), NULL, 10);
    *last = strtol(last_number, NULL, 10);
    return true;
}

/* PyTorch prints a UUID without its "GPU-". */
bool gpu_item_is_uuid(const char *item)
{
    return pattern_matches(item, "((GPU|MIG)-[-0-9a-f]+|[0-9a-f]{8}(-[-0-9a-f]*)?)$");
}

bool gpu_list_continues(const char *word)
{
    AUTO_STRV struct strv items = gpu_list_split(word);
    long unused;
    FOR_EACH (item, items)
        if (!gpu_item_is_range(*item, &unused, &unused) && !gpu_item_is_uuid(*item) &&
            !same_text(*item, "-"))
            return false;
    /* A module may be called gpu0 or deadbeef. */
    return *word && (!isalpha((unsigned char)*word) || strpbrk(word, ":,-"));
}
