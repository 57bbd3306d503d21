#include "health/probe/subset.h"

/* The shortest prefix of which it holds ends in an item that is needed; keep that, and search
 * before it again. Each search is binary. */
uint64_t subset_smallest(size_t count, bool (*holds)(void *context, uint64_t subset), void *context)
{
    if (count > 64)
        return UINT64_MAX;
    uint64_t needed = 0;
    for (size_t enough = count; enough > 0; enough--) {
        for (size_t too_few = 0; too_few + 1 < enough;) {
            size_t middle = (too_few + enough) / 2;
            *(holds(context, needed | subset_first(middle)) ? &enough : &too_few) = middle;
        }
        needed |= subset_first(enough) ^ subset_first(enough - 1);
        if (enough > 1 && holds(context, needed))
            break;
    }
    return needed;
}
