#include "rendezvous/store/table.h"

#include <search.h>

#define BLOCK_COST 32 /* malloc's header and rounding, or a node of the tree */

struct wait {
    struct table_entry *entry;
    struct waiter *waiter;
    TAILQ_ENTRY(wait) of_entry;
    LIST_ENTRY(wait) of_waiter;
};

_Static_assert(sizeof(struct table_entry) + (2 * sizeof(struct value)) + sizeof(struct wait) +
                       ((size_t)5 * BLOCK_COST) <=
                   TABLE_KEY_COST,
               "TABLE_KEY_COST is too low");

static void *allocate(struct store_table *table, size_t size)
{
    table->used += size + BLOCK_COST;
    return xcalloc(1, size);
}

static void release(struct store_table *table, void *block, size_t size)
{
    table->used -= size + BLOCK_COST;
    free(block);
}

struct value *value_new(struct store_table *table, struct span bytes)
{
    struct value *value = allocate(table, sizeof *value + bytes.length + 1);
    value->references = 1;
    value->length = bytes.length;
    memcpy(value->bytes, bytes.bytes, bytes.length);
    return value;
}

struct value *value_share(struct value *value)
{
    if (value)
        value->references++;
    return value;
}

void value_release(struct store_table *table, struct value *value)
{
    if (value && --value->references == 0)
        release(table, value, sizeof *value + value->length + 1);
}

/* An entry starts with its name, so a span can stand for one. */
static int compare_names(const void *first, const void *second)
{
    const struct span *a = first;
    const struct span *b = second;
    if (a->length != b->length)
        return a->length < b->length ? -1 : 1;
    return memcmp(a->bytes, b->bytes, a->length);
}

struct table_entry *table_find(const struct store_table *table, struct span key)
{
    struct table_entry **node = (struct table_entry **)tfind(&key, &table->tree, compare_names);
    return node ? *node : NULL;
}

static struct table_entry *find_or_add(struct store_table *table, struct span key)
{
    struct table_entry *entry = table_find(table, key);
    if (entry)
        return entry;
    entry = allocate(table, sizeof *entry + BLOCK_COST);
    entry->key = value_new(table, key);
    entry->name = (struct span){entry->key->bytes, key.length};
    STAILQ_INIT(&entry->queue);
    TAILQ_INIT(&entry->waits);
    TAILQ_INSERT_TAIL(&table->entries, entry, link);
    if (!tsearch(entry, &table->tree, compare_names))
        abort();
    return entry;
}

static void remove_if_empty(struct store_table *table, struct table_entry *entry)
{
    if (entry->value || entry->queue_length || !TAILQ_EMPTY(&entry->waits))
        return;
    tdelete(entry, &table->tree, compare_names);
    TAILQ_REMOVE(&table->entries, entry, link);
    value_release(table, entry->key);
    release(table, entry, sizeof *entry + BLOCK_COST);
}

struct value *table_get(const struct store_table *table, struct span key)
{
    const struct table_entry *entry = table_find(table, key);
    return entry ? entry->value : NULL;
}

bool table_has(const struct store_table *table, struct span key)
{
    const struct table_entry *entry = table_find(table, key);
    return entry && (entry->value || entry->queue_length);
}

struct table_entry *table_set(struct store_table *table, struct span key, struct span value)
{
    struct table_entry *entry = find_or_add(table, key);
    struct value *old = entry->value;
    entry->value = value_new(table, value);
    table->values += !old;
    value_release(table, old);
    return entry;
}

struct table_entry *table_append(struct store_table *table, struct span key, struct span more)
{
    struct table_entry *entry = table_find(table, key);
    if (!entry || !entry->value)
        return table_set(table, key, more);
    size_t length = entry->value->length;
    if (entry->value->references > 1) /* a reply has the old length */
        table_set(table, key, (struct span){entry->value->bytes, length});
    struct value *value = xrealloc(entry->value, sizeof *value + length + more.length + 1);
    memcpy(value->bytes + length, more.bytes, more.length);
    value->length += more.length;
    value->bytes[value->length] = '\0';
    table->used += more.length;
    entry->value = value;
    return entry;
}

bool table_delete(struct store_table *table, struct span key)
{
    struct table_entry *entry = table_find(table, key);
    if (!entry || !entry->value)
        return false;
    value_release(table, entry->value);
    entry->value = NULL;
    table->values--;
    remove_if_empty(table, entry);
    return true;
}

void table_wait(struct store_table *table, struct waiter *waiter, struct span key)
{
    struct wait *wait = allocate(table, sizeof *wait);
    wait->entry = find_or_add(table, key);
    wait->waiter = waiter;
    TAILQ_INSERT_TAIL(&wait->entry->waits, wait, of_entry);
    LIST_INSERT_HEAD(&waiter->waits, wait, of_waiter);
    waiter->missing++;
}

const struct table_entry *table_awaited(const struct waiter *waiter)
{
    return waiter->missing ? LIST_FIRST(&waiter->waits)->entry : NULL;
}

static void remove_wait(struct store_table *table, struct wait *wait)
{
    TAILQ_REMOVE(&wait->entry->waits, wait, of_entry);
    LIST_REMOVE(wait, of_waiter);
    wait->waiter->missing--;
    release(table, wait, sizeof *wait);
}

/* Gives whether that was the last key which its oldest waiter missed. */
static bool wake_oldest(struct store_table *table, struct table_entry *entry)
{
    struct waiter *waiter = TAILQ_FIRST(&entry->waits)->waiter;
    remove_wait(table, TAILQ_FIRST(&entry->waits));
    waiter->is_woken = waiter->missing == 0;
    if (waiter->is_woken)
        TAILQ_INSERT_TAIL(&table->woken, waiter, link);
    return waiter->is_woken;
}

void table_wake(struct store_table *table, struct table_entry *entry)
{
    while (!TAILQ_EMPTY(&entry->waits))
        wake_oldest(table, entry);
}

void table_cancel(struct store_table *table, struct waiter *waiter)
{
    while (!LIST_EMPTY(&waiter->waits)) {
        struct table_entry *entry = LIST_FIRST(&waiter->waits)->entry;
        remove_wait(table, LIST_FIRST(&waiter->waits));
        remove_if_empty(table, entry);
    }
    if (waiter->is_woken)
        TAILQ_REMOVE(&table->woken, waiter, link);
    waiter->is_woken = false;
}

void table_push(struct store_table *table, struct span key, struct span value)
{
    struct table_entry *entry = find_or_add(table, key);
    struct queue_item *item = allocate(table, sizeof *item);
    item->value = value_new(table, value);
    STAILQ_INSERT_TAIL(&entry->queue, item, link);
    entry->queue_length++;
    /* A client pops after its wait, and raises if another has taken the item. */
    for (bool woke = false; !woke && !TAILQ_EMPTY(&entry->waits);)
        woke = wake_oldest(table, entry);
}

struct value *table_pop(struct store_table *table, struct span key)
{
    struct table_entry *entry = table_find(table, key);
    struct queue_item *item = entry ? STAILQ_FIRST(&entry->queue) : NULL;
    if (!item)
        return NULL;
    struct value *value = item->value;
    STAILQ_REMOVE_HEAD(&entry->queue, link);
    release(table, item, sizeof *item);
    entry->queue_length--;
    remove_if_empty(table, entry);
    return value;
}

void table_open(struct store_table *table)
{
    *table = (struct store_table){0};
    TAILQ_INIT(&table->entries);
    TAILQ_INIT(&table->woken);
}

void table_close(struct store_table *table)
{
    for (const struct table_entry *entry; (entry = TAILQ_FIRST(&table->entries));)
        if (!table_delete(table, entry->name))
            value_release(table, table_pop(table, entry->name));
}
