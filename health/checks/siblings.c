#include "health/checks/siblings.h"

size_t siblings_judge(struct sibling *items, size_t count, double least)
{
    AUTO_FREE double *values = xcalloc(count + 1, sizeof *values);
    size_t like = 0;
    size_t behind = 0;
    FOR_ARRAY (item, items, count) {
        /* Most have the kind of the one before them, so a thousand nodes are sorted once. */
        if (item == items || !same_text(item->kind.text, item[-1].kind.text)) {
            like = 0;
            FOR_ARRAY (other, items, count)
                if (other->value >= 0 && same_text(other->kind.text, item->kind.text))
                    values[like++] = other->value;
            qsort(values, like, sizeof *values, compare_doubles);
        }
        item->usual = values[like / 2];
        item->is_behind = item->value >= 0 && item->value < least * item->usual;
        behind += item->is_behind;
    }
    return behind;
}
