/* What the store holds: under each key a value, a queue, and the clients that wait for either. It
 * counts its memory, and does no I/O. */
#pragma once

#include "rendezvous/store/request.h"

#include <sys/queue.h>

/* Shared between the table and the replies that have not been sent, so that a value which all ranks
 * read is in memory once. */
struct value {
    size_t references;
    size_t length;
    char bytes[]; /* with a NUL after them */
};

struct queue_item {
    struct value *value;
    STAILQ_ENTRY(queue_item) link;
};

struct waiter {
    size_t missing; /* the keys that it still waits for */
    LIST_HEAD(, wait) waits;
    bool is_woken; /* its wait has ended, and it is in the table's list of those */
    TAILQ_ENTRY(waiter) link;
};

struct table_entry {
    struct span name; /* the bytes of `key` */
    struct value *key;
    struct value *value; /* NULL if it is not set */
    STAILQ_HEAD(, queue_item) queue;
    size_t queue_length;
    TAILQ_HEAD(, wait) waits; /* the oldest first */
    TAILQ_ENTRY(table_entry) link;
};

struct store_table {
    void *tree;
    TAILQ_HEAD(, table_entry) entries;
    TAILQ_HEAD(, waiter) woken;
    size_t values; /* entries that have one */
    size_t used;   /* bytes, with those that the clients add for their buffers */
};

/* The most that one key adds to `used`, besides its own bytes and its value's. */
#define TABLE_KEY_COST 384

/* `table` must stay in place. */
void table_open(struct store_table *table);
/* Every waiter must be cancelled first. */
void table_close(struct store_table *table);

struct value *value_new(struct store_table *table, struct span bytes);
/* Both accept NULL. */
struct value *value_share(struct value *value);
void value_release(struct store_table *table, struct value *value);

/* NULL if it has no value, no queue and no waiter. */
struct table_entry *table_find(const struct store_table *table, struct span key);
/* NULL if it is not set. */
struct value *table_get(const struct store_table *table, struct span key);
/* Whether it has a value, or an item in its queue. */
bool table_has(const struct store_table *table, struct span key);
/* These two wake nobody. */
struct table_entry *table_set(struct store_table *table, struct span key, struct span value);
struct table_entry *table_append(struct store_table *table, struct span key, struct span more);
bool table_delete(struct store_table *table, struct span key);
/* Wakes one waiter. */
void table_push(struct store_table *table, struct span key, struct span value);
/* NULL if the queue is empty. The caller releases it. */
struct value *table_pop(struct store_table *table, struct span key);

/* Adds a key to those that a zeroed or used waiter waits for. */
void table_wait(struct store_table *table, struct waiter *waiter, struct span key);
/* One of the entries that it waits for, or NULL. */
const struct table_entry *table_awaited(const struct waiter *waiter);
/* For an entry with a value: its waiters no longer miss it. */
void table_wake(struct store_table *table, struct table_entry *entry);
/* Ends its wait, and takes it from the list of the woken. */
void table_cancel(struct store_table *table, struct waiter *waiter);
