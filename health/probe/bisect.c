#include "health/probe/bisect.h"

/* A binary search finds the shortest prefix for which `holds` is true. Its last item is needed.
 * Keep that item, and repeat with the items before it. */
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

int narrow_nodes(int nodes, bool (*is_bad)(void *context, struct node_set set), void *context)
{
    if (nodes < 3)
        return -1;
    /* The shortest bad prefix ends in the faulty node. One node alone cannot be tested. */
    int bad = nodes;
    for (int good = 1; good + 1 < bad;) {
        int middle = (good + bad) / 2;
        *(is_bad(context, (struct node_set){0, middle, -1}) ? &bad : &good) = middle;
    }
    int suspect = bad == 2 && is_bad(context, (struct node_set){0, 3, 1}) ? 0 : bad - 1;
    return is_bad(context, (struct node_set){0, nodes, suspect}) ? -1 : suspect;
}
