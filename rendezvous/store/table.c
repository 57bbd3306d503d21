#include "rendezvous/store/table.h"

#include <search.h>

#define BLOCK_COST 32 /* malloc's header and rounding, or a node of the tree */
/* Older releases put the attempt's number before it. */
#define GROUP_NAME "/default_pg/0//cpu//0/"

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

struct store_table table;

static void *allocate(size_t size)
{
    table.used += size + BLOCK_COST;
    return xcalloc(1, size);
}

static void release(void *block, size_t size)
{
    table.used -= size + BLOCK_COST;
    free(block);
}

struct value *value_new(struct span bytes)
{
    struct value *value = allocate(sizeof *value + bytes.length + 1);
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

void value_release(struct value *value)
{
    if (value && --value->references == 0)
        release(value, sizeof *value + value->length + 1);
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

struct table_entry *table_find(struct span key)
{
    struct table_entry **node = (struct table_entry **)tfind(&key, &table.tree, compare_names);
    return node ? *node : NULL;
}

struct table_entry *table_find_or_add(struct span key)
{
    struct table_entry *entry = table_find(key);
    if (entry)
        return entry;
    entry = allocate(sizeof *entry + BLOCK_COST);
    entry->key = value_new(key);
    entry->name = (struct span){entry->key->bytes, key.length};
    STAILQ_INIT(&entry->queue);
    TAILQ_INIT(&entry->waits);
    TAILQ_INSERT_TAIL(&table.entries, entry, link);
    if (!tsearch(entry, &table.tree, compare_names))
        abort();
    return entry;
}

void table_tidy(struct table_entry *entry)
{
    if (entry->value || entry->queue_length || !TAILQ_EMPTY(&entry->waits))
        return;
    tdelete(entry, &table.tree, compare_names);
    TAILQ_REMOVE(&table.entries, entry, link);
    value_release(entry->key);
    release(entry, sizeof *entry + BLOCK_COST);
}

void table_set(struct table_entry *entry, struct value *value)
{
    if (entry->value)
        table.values--;
    if (value)
        table.values++;
    value_release(entry->value);
    entry->value = value;
}

void table_append(struct table_entry *entry, struct span more)
{
    if (!entry->value) {
        table_set(entry, value_new(more));
        return;
    }
    size_t length = entry->value->length;
    if (entry->value->references > 1) /* a reply has the old length */
        table_set(entry, value_new((struct span){entry->value->bytes, length}));
    struct value *value = xrealloc(entry->value, sizeof *value + length + more.length + 1);
    memcpy(value->bytes + length, more.bytes, more.length);
    value->length += more.length;
    value->bytes[value->length] = '\0';
    table.used += more.length;
    entry->value = value;
}

void table_wait(struct waiter *waiter, struct table_entry *entry)
{
    struct wait *wait = allocate(sizeof *wait);
    wait->entry = entry;
    wait->waiter = waiter;
    TAILQ_INSERT_TAIL(&entry->waits, wait, of_entry);
    LIST_INSERT_HEAD(&waiter->waits, wait, of_waiter);
}

static void remove_wait(struct wait *wait)
{
    TAILQ_REMOVE(&wait->entry->waits, wait, of_entry);
    LIST_REMOVE(wait, of_waiter);
    release(wait, sizeof *wait);
}

/* Ends the entry's waits, the oldest first. With `only_one`, it stops when a waiter is woken. */
static void wake(struct table_entry *entry, bool only_one)
{
    for (struct wait *wait; (wait = TAILQ_FIRST(&entry->waits));) {
        struct waiter *waiter = wait->waiter;
        remove_wait(wait);
        if (!LIST_EMPTY(&waiter->waits))
            continue;
        waiter->is_woken = true;
        TAILQ_INSERT_TAIL(&table.woken, waiter, link);
        if (only_one)
            return;
    }
}

void table_wake(struct table_entry *entry)
{
    if (entry->value)
        wake(entry, false);
}

void table_cancel(struct waiter *waiter)
{
    for (struct wait *wait; (wait = LIST_FIRST(&waiter->waits));) {
        struct table_entry *entry = wait->entry;
        remove_wait(wait);
        table_tidy(entry);
    }
    if (waiter->is_woken)
        TAILQ_REMOVE(&table.woken, waiter, link);
    waiter->is_woken = false;
}

void table_push(struct table_entry *entry, struct span bytes)
{
    struct value *value = value_new(bytes);
    STAILQ_INSERT_TAIL(&entry->queue, value, in_queue);
    entry->queue_length++;
    /* A client pops after its wait, and raises if another has taken the item. */
    wake(entry, true);
}

struct value *table_pop(struct table_entry *entry)
{
    struct value *value = STAILQ_FIRST(&entry->queue);
    STAILQ_REMOVE_HEAD(&entry->queue, in_queue);
    entry->queue_length--;
    return value;
}

void table_open(void)
{
    table = (struct store_table){0};
    TAILQ_INIT(&table.entries);
    TAILQ_INIT(&table.woken);
}

bool first_group_note_wait(struct first_group *group, const struct waiter *waiter)
{
    const struct wait *wait = LIST_FIRST(&waiter->waits);
    if (!wait || wait->entry->name.length >= sizeof group->prefix.text)
        return false;
    const char *key = wait->entry->name.bytes;
    const char *name = strstr(key, GROUP_NAME);
    if (name)
        group->prefix = make_label("%.*s" GROUP_NAME, (int)(name - key), key);
    return name;
}

json_t *first_group_absent(const struct first_group *group)
{
    json_t *absent = json_array();
    bool awaited = false;
    for (int rank = 0; rank < group->world_size; rank++) {
        AUTO_FREE char *key = xformat("%s%d", group->prefix.text, rank);
        const struct table_entry *entry = table_find((struct span){key, strlen(key)});
        if (entry && entry->value)
            continue;
        json_array_append_new(absent, json_integer(rank));
        awaited |= entry != NULL;
    }
    if (!awaited)
        json_array_clear(absent);
    return absent;
}
