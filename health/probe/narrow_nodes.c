#include "health/probe/narrow_nodes.h"

int narrow_nodes(int nodes, bool (*is_bad)(void *context, struct node_set set), void *context)
{
    if (nodes < 3)
        return -1;
    /* The shortest bad prefix ends in the culprit; but one node alone shows nothing. */
    int bad = nodes;
    for (int good = 1; good + 1 < bad;) {
        int middle = (good + bad) / 2;
        *(is_bad(context, (struct node_set){0, middle, -1}) ? &bad : &good) = middle;
    }
    int suspect = bad == 2 && is_bad(context, (struct node_set){0, 3, 1}) ? 0 : bad - 1;
    return is_bad(context, (struct node_set){0, nodes, suspect}) ? -1 : suspect;
}
