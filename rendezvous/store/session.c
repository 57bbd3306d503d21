#include "rendezvous/store/session.h"

enum { KEYS_READY = 0, KEYS_NOT_READY = 1 };
enum { STOP_WAITING = 0, WAIT_CANCELED = 1 };

/* The fields of each request that has any. An item is a key and then its values. With `counted`,
 * the number of items comes first; otherwise there is one, or none. A number of `tail` bytes may
 * follow. */
static const struct form {
    size_t strings; /* in an item */
    bool stores;    /* short requests that store nothing still run when the store is full */
    bool counted;
    size_t tail;
} forms[] = {
    [QUERY_VALIDATE] = {.tail = 4},
    [QUERY_SET] = {2, .stores = true},
    [QUERY_COMPARE_SET] = {3, .stores = true},
    [QUERY_GET] = {.strings = 1},
    [QUERY_ADD] = {1, .stores = true, .tail = 8},
    [QUERY_CHECK] = {1, .counted = true},
    [QUERY_WAIT] = {1, .stores = true, .counted = true},
    [QUERY_DELETE_KEY] = {.strings = 1},
    [QUERY_APPEND] = {2, .stores = true},
    [QUERY_MULTI_GET] = {1, .counted = true},
    [QUERY_MULTI_SET] = {2, .stores = true, .counted = true},
    [QUERY_PING] = {.tail = 4},
    [QUERY_QUEUE_PUSH] = {2, .stores = true},
    [QUERY_QUEUE_POP] = {.strings = 1},
    [QUERY_QUEUE_LEN] = {.strings = 1},
    [QUERY_BARRIER] = {1, .stores = true, .tail = 8},
};

/* Reading a request. */

static uint64_t read_number(const char *bytes)
{
    uint64_t number;
    memcpy(&number, bytes, sizeof number);
    return number;
}

static struct span take_string(const char **at)
{
    struct span string = {*at + sizeof(uint64_t), read_number(*at)};
    *at = string.bytes + string.length;
    return string;
}

static size_t header_size(enum query query)
{
    return forms[query].counted ? 1 + sizeof(uint64_t) : 1;
}

/* Finds where the request ends, as far as `input` shows. That starts at the request, and may be
 * longer or shorter. A length past its limit is refused before its bytes come. */
static enum refusal measure(struct request *request, struct span input)
{
    request->query = (unsigned char)*input.bytes;
    if (request->query >= COUNT_OF(forms))
        return REFUSAL_UNKNOWN;
    const struct form *form = &forms[request->query];
    size_t header = request->size = header_size(request->query);
    if (input.length < header)
        return REFUSAL_NONE;
    request->items = form->counted ? read_number(input.bytes + 1) : form->strings > 0;
    if (request->items > STORE_ITEMS_MAX)
        return REFUSAL_ITEMS;
    for (; request->strings < request->items * form->strings; request->strings++) {
        request->size = header + request->end + sizeof(uint64_t);
        if (input.length < request->size)
            return REFUSAL_NONE;
        uint64_t length = read_number(input.bytes + header + request->end);
        if (length > STORE_KEY_MAX && request->strings % form->strings == 0)
            return REFUSAL_KEY;
        if (length > STORE_VALUE_MAX)
            return REFUSAL_VALUE;
        request->end += sizeof length + length;
    }
    request->size = header + request->end + form->tail;
    return REFUSAL_NONE;
}

/* Replying. */

static void reply_byte(struct session *session, char byte)
{
    text_add(&session->output, &byte, 1);
}

static void reply_number(struct session *session, uint64_t number)
{
    text_add(&session->output, (const char *)&number, sizeof number);
}

/* Takes the reference. Strings are the last part of a reply. */
static void reply_string(struct session *session, struct value *value)
{
    *APPEND(session->strings, session->string_count) = value;
}

static void drop_strings(struct session *session)
{
    while (session->strings_sent < session->string_count)
        value_release(session->strings[session->strings_sent++]);
    free_at((void *)&session->strings);
    session->string_count = session->strings_sent = 0;
}

/* Moves what is owed into `output`. Returns whether there is room for another reply. */
static bool fill_output(struct session *session)
{
    struct text *output = &session->output;
    while (session->strings_sent < session->string_count && output->length < SESSION_OUTPUT_MAX) {
        struct value *value = session->strings[session->strings_sent];
        size_t length = value ? value->length : 0;
        size_t part = MIN(length - session->bytes_sent, SESSION_OUTPUT_MAX);
        if (session->bytes_sent == 0)
            reply_number(session, length);
        if (value)
            text_add(output, value->bytes + session->bytes_sent, part);
        session->bytes_sent += part;
        if (session->bytes_sent == length) {
            value_release(value);
            session->strings_sent++;
            session->bytes_sent = 0;
        }
    }
    if (session->strings_sent < session->string_count)
        return false;
    drop_strings(session);
    if (session->owes_wake || session->waiter.is_woken) {
        table_cancel(&session->waiter);
        session->owes_wake = false;
        reply_byte(session, STOP_WAITING);
    }
    return output->length < SESSION_OUTPUT_MAX;
}

/* Running a request. */

static void compare_set(struct session *session, struct table_entry *entry, const char **at)
{
    struct span expected = take_string(at);
    const struct value *old = entry->value;
    if (!old && expected.length) { /* PyTorch answers as if the key had that value */
        reply_string(session, value_new(expected));
        return;
    }
    if (!old ||
        (old->length == expected.length && memcmp(old->bytes, expected.bytes, old->length) == 0))
        table_set(entry, value_new(take_string(at)));
    table_wake(entry);
    reply_string(session, value_share(entry->value));
}

/* For add and barrier, whose field is `number`. Counters are kept as decimal text. As in PyTorch,
 * a barrier's count is never reset, and a cancelled wait stays counted. */
static void add(struct session *session, struct table_entry *entry, uint64_t number)
{
    bool is_barrier = session->request.query == QUERY_BARRIER;
    const char *old = entry->value ? entry->value->bytes : "0";
    char *end;
    errno = 0;
    uint64_t sum = (uint64_t)strtoll(old, &end, 10) + (is_barrier ? 1 : number);
    if (errno || end == old) {
        session->refusal = REFUSAL_NOT_A_NUMBER;
        return;
    }
    struct label digits = make_label("%lld", (long long)sum);
    table_set(entry, value_new((struct span){digits.text, strlen(digits.text)}));
    if (is_barrier) {
        table_cancel(&session->waiter);
        table_wait(&session->waiter, entry);
    } else {
        reply_number(session, sum);
    }
    if (!is_barrier || (int64_t)sum >= (int64_t)number)
        table_wake(entry);
}

/* Runs the request on one of its keys. `at` is what follows that key. */
static void run_item(struct session *session, struct table_entry *entry, const char **at)
{
    enum query query = session->request.query;
    switch (query) {
    case QUERY_SET:
    case QUERY_MULTI_SET:
        table_set(entry, value_new(take_string(at)));
        table_wake(entry);
        break;
    case QUERY_APPEND:
        table_append(entry, take_string(at));
        table_wake(entry);
        break;
    case QUERY_COMPARE_SET:
        compare_set(session, entry, at);
        break;
    case QUERY_GET:
    case QUERY_MULTI_GET:
        reply_string(session, value_share(entry->value));
        break;
    case QUERY_DELETE_KEY:
        reply_number(session, entry->value != NULL);
        table_set(entry, NULL);
        break;
    case QUERY_ADD:
    case QUERY_BARRIER:
        add(session, entry, read_number(*at));
        break;
    case QUERY_QUEUE_PUSH:
        table_push(entry, take_string(at));
        break;
    case QUERY_QUEUE_LEN:
    case QUERY_QUEUE_POP: /* it also returns the length, as it was before */
        reply_number(session, entry->queue_length);
        if (entry->queue_length && query == QUERY_QUEUE_POP)
            reply_string(session, table_pop(entry));
        break;
    default:
        break;
    }
}

/* `at` is the first field of a request that has come whole. */
static void run_request(struct session *session, const char *at)
{
    enum query query = session->request.query;
    if (query == QUERY_WAIT || query == QUERY_CANCEL_WAIT)
        table_cancel(&session->waiter);
    bool all_exist = true;
    for (size_t i = 0; i < session->request.items; i++) {
        struct table_entry *entry = table_find_or_add(take_string(&at));
        bool exists = entry->value || entry->queue_length;
        all_exist &= exists;
        if (query == QUERY_WAIT && !exists)
            table_wait(&session->waiter, entry);
        run_item(session, entry, &at);
        table_tidy(entry);
    }
    if (query == QUERY_CHECK)
        reply_byte(session, all_exist ? KEYS_READY : KEYS_NOT_READY);
    else if (query == QUERY_WAIT && all_exist)
        reply_byte(session, STOP_WAITING);
    else if (query == QUERY_CANCEL_WAIT)
        reply_byte(session, WAIT_CANCELED);
    else if (query == QUERY_PING) /* its nonce */
        text_add(&session->output, at, forms[query].tail);
    else if (query == QUERY_GETNUMKEYS || query == QUERY_LIST_KEYS)
        reply_number(session, table.values);
    if (query != QUERY_LIST_KEYS)
        return;
    struct table_entry *entry;
    TAILQ_FOREACH(entry, &table.entries, link)
    if (entry->value)
        reply_string(session, value_share(entry->key));
}

/* Admitting a request. */

/* Until it has sent the magic number, a peer can make us keep only a few bytes. */
static enum refusal check_first_byte(struct session *session, unsigned char first)
{
    static const char tls_alert[] = {0x15, 3, 3, 0, 2, 2, 70}; /* fatal: protocol version */
    enum { TLS_HANDSHAKE = 0x16 };
    if (first == QUERY_VALIDATE)
        return REFUSAL_NONE;
    if (first == TLS_HANDSHAKE) {
        text_add(&session->output, tls_alert, sizeof tls_alert);
        return REFUSAL_TLS;
    }
    /* Before torch 2.2, a client starts with any request. */
    return first <= QUERY_BARRIER ? REFUSAL_UNKNOWN : REFUSAL_STRANGER;
}

static bool fits(const struct session *session, struct span input)
{
    const struct request *request = &session->request;
    size_t used = table.used - session->counted;
    /* An append copies a value that a reply still holds. */
    if (request->query == QUERY_APPEND && input.length >= request->size) {
        const struct table_entry *entry = table_find(take_string(&(const char *){input.bytes + 1}));
        if (entry && entry->value && entry->value->references > 1)
            used += entry->value->length;
    }
    if (forms[request->query].stores)
        return used + request->size + (request->strings * TABLE_KEY_COST) <= session->memory_limit;
    /* Clients that never read their long replies must leave room for the ranks' keys. */
    size_t strings = request->query == QUERY_LIST_KEYS ? table.values : request->strings;
    size_t cost = request->size + (strings * sizeof(struct value *));
    return cost <= SESSION_OUTPUT_MAX || used + cost <= session->memory_limit / 4 * 3;
}

/* Returns the bytes that it has used: none if the request has not come whole, or is refused. */
static size_t run_one(struct session *session, struct span input)
{
    struct request *request = &session->request;
    if (!session->validated)
        session->refusal = check_first_byte(session, (unsigned char)*input.bytes);
    if (!session->refusal)
        session->refusal = measure(request, input);
    if (!session->refusal && !fits(session, input))
        session->refusal = REFUSAL_MEMORY;
    size_t size = request->size;
    if (session->refusal || input.length < size)
        return 0;
    const char *fields = input.bytes + header_size(request->query);
    if (request->query != QUERY_VALIDATE) {
        run_request(session, fields);
    } else if (memcmp(fields, &(uint32_t){STORE_MAGIC}, sizeof(uint32_t)) != 0) {
        session->refusal = REFUSAL_UNKNOWN;
    } else {
        session->validated = true;
        session->refusal = session->denied;
    }
    *request = (struct request){0};
    return size;
}

static void count_memory(struct session *session)
{
    size_t held = session->input.length + (session->string_count * sizeof(struct value *));
    table.used += held - session->counted;
    session->counted = held;
}

bool session_run(struct session *session, struct span bytes)
{
    struct text *input = &session->input;
    if (bytes.length)
        text_add(input, bytes.bytes, bytes.length);
    size_t done = 0;
    bool has_room = fill_output(session);
    while (has_room && !session->refusal && done < input->length) {
        size_t size = run_one(session, (struct span){input->data + done, input->length - done});
        if (!size)
            break;
        done += size;
        has_room = fill_output(session);
    }
    if (done) { /* a copy, so that the buffer of a large value is given back */
        AUTO_TEXT struct text old = *input;
        *input = (struct text){0};
        text_add(input, old.data + done, old.length - done);
    }
    count_memory(session);
    return !has_room;
}

struct session *session_next_woken(void)
{
    struct session *session = (struct session *)TAILQ_FIRST(&table.woken);
    if (!session)
        return NULL;
    table_cancel(&session->waiter);
    session->owes_wake = true;
    return session;
}

void session_close(struct session *session)
{
    table_cancel(&session->waiter);
    drop_strings(session);
    text_free(&session->input);
    text_free(&session->output);
    count_memory(session);
}
