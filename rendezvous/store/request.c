#include "rendezvous/store/request.h"

/* An item is a key and then its values. With `counted`, the number of items comes first; otherwise
 * there is one. A number of `tail` bytes may follow. */
static const struct {
    bool counted;
    size_t item_strings, tail;
} forms[] = {
    [QUERY_VALIDATE] = {.tail = 4},
    [QUERY_SET] = {.item_strings = 2},
    [QUERY_COMPARE_SET] = {.item_strings = 3},
    [QUERY_GET] = {.item_strings = 1},
    [QUERY_ADD] = {.item_strings = 1, .tail = 8},
    [QUERY_CHECK] = {.counted = true, .item_strings = 1},
    [QUERY_WAIT] = {.counted = true, .item_strings = 1},
    [QUERY_GETNUMKEYS] = {0},
    [QUERY_DELETE_KEY] = {.item_strings = 1},
    [QUERY_APPEND] = {.item_strings = 2},
    [QUERY_MULTI_GET] = {.counted = true, .item_strings = 1},
    [QUERY_MULTI_SET] = {.counted = true, .item_strings = 2},
    [QUERY_CANCEL_WAIT] = {0},
    [QUERY_PING] = {.tail = 4},
    [QUERY_QUEUE_PUSH] = {.item_strings = 2},
    [QUERY_QUEUE_POP] = {.item_strings = 1},
    [QUERY_QUEUE_LEN] = {.item_strings = 1},
    [QUERY_LIST_KEYS] = {0},
    [QUERY_BARRIER] = {.item_strings = 1, .tail = 8},
};

static uint64_t read_uint64(const char *bytes)
{
    uint64_t number;
    memcpy(&number, bytes, sizeof number);
    return number;
}

enum refusal request_decode(struct request *request, struct span input)
{
    if (input.length == 0)
        return REFUSAL_NONE;
    unsigned char query = (unsigned char)*input.bytes;
    if (query >= COUNT_OF(forms))
        return REFUSAL_UNKNOWN;
    size_t header = forms[query].counted ? 1 + sizeof(uint64_t) : 1;
    size_t item_strings = forms[query].item_strings;
    request->query = query;
    request->size = header;
    if (input.length < header)
        return REFUSAL_NONE;
    uint64_t items = forms[query].counted ? read_uint64(input.bytes + 1) : item_strings > 0;
    if (items > STORE_ITEMS_MAX)
        return REFUSAL_ITEMS;
    request->items = items;
    request->end = request->strings ? request->end : header;
    for (; request->strings < items * item_strings; request->strings++) {
        request->size = request->end + sizeof(uint64_t);
        if (input.length < request->size)
            return REFUSAL_NONE;
        uint64_t length = read_uint64(input.bytes + request->end);
        bool is_key = request->strings % item_strings == 0;
        if (length > (is_key ? STORE_KEY_MAX : STORE_VALUE_MAX))
            return is_key ? REFUSAL_KEY : REFUSAL_VALUE;
        request->end = request->size + length;
    }
    request->size = request->end + forms[query].tail;
    request->complete = input.length >= request->size;
    request->next = input.bytes + header;
    return REFUSAL_NONE;
}

static const char *take(struct request *request, size_t length)
{
    request->next += length;
    return request->next - length;
}

struct span request_take_string(struct request *request)
{
    size_t length = read_uint64(take(request, sizeof(uint64_t)));
    return (struct span){take(request, length), length};
}

uint32_t request_take_uint32(struct request *request)
{
    uint32_t number;
    memcpy(&number, take(request, sizeof number), sizeof number);
    return number;
}

int64_t request_take_int64(struct request *request)
{
    return (int64_t)read_uint64(take(request, sizeof(uint64_t)));
}
