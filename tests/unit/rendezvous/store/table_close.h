/* The store never empties its table. Tests do, to see that all memory was counted. */
#pragma once

#include "rendezvous/store/table.h"

/* Every waiter must be cancelled first. */
static inline void table_close(void)
{
    for (struct table_entry *entry; (entry = TAILQ_FIRST(&table.entries));) {
        table_set(entry, NULL);
        while (entry->queue_length)
            value_release(table_pop(entry));
        table_tidy(entry);
    }
}
