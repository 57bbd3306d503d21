#include "base/pattern.h"

#include <pthread.h>
#include <regex.h>

#define MOST_GROUPS 16

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct compiled {
    const char *pattern;
    regex_t regex;
} *known;
static size_t known_count;

static const regex_t *compile(const char *pattern)
{
    FOR_ARRAY (entry, known, known_count)
        if (entry->pattern == pattern)
            return &entry->regex;
    struct compiled *entry = APPEND(known, known_count);
    entry->pattern = pattern;
    AUTO_FREE char *anchored = xformat("^(%s)", pattern);
    if (regcomp(&entry->regex, anchored, REG_EXTENDED | REG_ICASE) != 0)
        abort();
    return &entry->regex;
}

struct match pattern_match(const char *text, const char *pattern)
{
    struct match match = {0};
    regmatch_t groups[MOST_GROUPS];
    pthread_mutex_lock(&lock);
    if (regexec(compile(pattern), text, MOST_GROUPS, groups, 0) == 0)
        FOR_ARRAY (group, groups, MOST_GROUPS)
            if (group->rm_so >= 0)
                match = (struct match){text + group->rm_so, (size_t)(group->rm_eo - group->rm_so)};
    pthread_mutex_unlock(&lock);
    return match;
}

bool pattern_matches(const char *text, const char *pattern)
{
    return pattern_match(text, pattern).start;
}
