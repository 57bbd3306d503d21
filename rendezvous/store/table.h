/* What the store holds: under each key a value, a queue, and the clients that wait for either. It
 * counts its memory, and does no I/O. */
#pragma once

#include "base/json.h"

#include <sys/queue.h>

struct span {
    const char *bytes;
    size_t length;
};

/* Shared between the table and the replies that have not been sent, so that a value which all ranks
 * read is in memory once. */
struct value {
    STAILQ_ENTRY(value) in_queue;
    size_t references;
    size_t length;
    char bytes[]; /* with a NUL after them */
};

struct waiter {
    LIST_HEAD(, wait) waits; /* one for each key that it still misses */
    bool is_woken;           /* its wait has ended, and it is in the table's list of those */
    TAILQ_ENTRY(waiter) link;
};

struct table_entry {
    struct span name; /* the bytes of `key` */
    struct value *key;
    struct value *value; /* NULL if it is not set */
    STAILQ_HEAD(, value) queue;
    size_t queue_length;
    TAILQ_HEAD(, wait) waits; /* the oldest first */
    TAILQ_ENTRY(table_entry) link;
};

/* A process has one table. */
extern struct store_table {
    void *tree;
    TAILQ_HEAD(, table_entry) entries;
    TAILQ_HEAD(, waiter) woken;
    size_t values; /* entries that have one */
    size_t used;   /* bytes, with those that the clients add for their buffers */
} table;

/* The most that one key adds to `used`, besides its own bytes and its value's. */
#define TABLE_KEY_COST 384

void table_open(void);

struct value *value_new(struct span bytes);
/* Both accept NULL. */
struct value *value_share(struct value *value);
void value_release(struct value *value);

/* NULL if it has no value, no queue and no waiter. */
struct table_entry *table_find(struct span key);
/* Adds an empty entry if there is none. Call table_tidy when done with it. */
struct table_entry *table_find_or_add(struct span key);
/* Removes the entry if it is empty. */
void table_tidy(struct table_entry *entry);

/* Takes the reference; NULL deletes the value. These two wake nobody. */
void table_set(struct table_entry *entry, struct value *value);
void table_append(struct table_entry *entry, struct span more);
/* Wakes one waiter. */
void table_push(struct table_entry *entry, struct span bytes);
/* For a queue that is not empty. The caller releases the value. */
struct value *table_pop(struct table_entry *entry);

/* Adds a key to those that a zeroed or used waiter waits for. */
void table_wait(struct waiter *waiter, struct table_entry *entry);
/* If the entry has a value, its waiters no longer miss it. */
void table_wake(struct table_entry *entry);
/* Ends its wait, and takes it from the list of the woken. */
void table_cancel(struct waiter *waiter);

/* Which ranks have not come to init_process_group, as far as the store can see. On gloo, each rank
 * sets a key that ends in its number, and waits for those of the others. NCCL leaves no such keys,
 * and those of later groups do not show the ranks' global numbers. */
struct first_group {
    int world_size;
    struct label prefix; /* of its keys */
};

/* Whether this waiter misses a rank's key. If so, the prefix is kept. */
bool first_group_note_wait(struct first_group *group, const struct waiter *waiter);
/* The ranks whose keys are not set, as an array. It is empty if nobody waits for them. */
json_t *first_group_absent(const struct first_group *group);
