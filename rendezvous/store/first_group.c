#include "rendezvous/store/first_group.h"

/* Older releases put the number of the attempt before it. */
#define GROUP_NAME "/default_pg/0//cpu//0/"

bool first_group_note_wait(struct first_group *group, const struct waiter *waiter)
{
    const struct table_entry *entry = table_awaited(waiter);
    const char *name = entry && entry->name.length < sizeof group->prefix.text
                           ? strstr(entry->name.bytes, GROUP_NAME)
                           : NULL;
    if (name)
        snprintf(group->prefix.text, sizeof group->prefix.text, "%.*s" GROUP_NAME,
                 (int)(name - entry->name.bytes), entry->name.bytes);
    return name != NULL;
}

json_t *first_group_absent(const struct first_group *group, const struct store_table *table)
{
    json_t *absent = json_array();
    bool awaited = false;
    for (int rank = 0; rank < group->world_size; rank++) {
        AUTO_FREE char *key = xformat("%s%d", group->prefix.text, rank);
        const struct table_entry *entry = table_find(table, (struct span){key, strlen(key)});
        if (entry && entry->value)
            continue;
        json_array_append_new(absent, json_integer(rank));
        awaited |= entry != NULL;
    }
    if (!awaited)
        json_array_clear(absent);
    return absent;
}
