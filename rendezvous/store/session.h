/* One client of the store: takes its bytes, runs its requests on the table, and returns the bytes
 * of the replies. It does no I/O.
 *
 * The requests are those of PyTorch's TCPStore, from torch 2.2 on. A request is its number in one
 * byte, then its fields. Integers are in host order, and a string is a 64-bit length and its bytes.
 * There is no frame length, so an unknown request cannot be skipped.
 *
 * The replies are those of PyTorch's libuv server, with one exception: a compare_set that leaves a
 * key absent wakes nobody, as in PyTorch's older server. */
#pragma once

#include "rendezvous/store/table.h"

#define STORE_MAGIC 0x3c85f7ceU

/* PyTorch's libuv server takes 8 KiB, 8 MiB and 131,072; its older server has no limits. The
 * messages in server.c quote ours. */
#define STORE_KEY_MAX ((uint64_t)1 << 20)
#define STORE_VALUE_MAX ((uint64_t)1 << 30)
#define STORE_ITEMS_MAX ((uint64_t)1 << 22)

/* No request is run while this much of the replies is unsent. */
#define SESSION_OUTPUT_MAX ((size_t)64 * 1024)

/* QueryType, in torch's TCPStoreBackend.hpp. */
enum query {
    QUERY_VALIDATE = 0,
    QUERY_SET = 1,
    QUERY_COMPARE_SET = 2,
    QUERY_GET = 3,
    QUERY_ADD = 4,
    QUERY_CHECK = 5,
    QUERY_WAIT = 6,
    QUERY_GETNUMKEYS = 7,
    QUERY_DELETE_KEY = 8,
    QUERY_APPEND = 9,
    QUERY_MULTI_GET = 10,
    QUERY_MULTI_SET = 11,
    QUERY_CANCEL_WAIT = 12,
    QUERY_PING = 13,
    QUERY_QUEUE_PUSH = 14,
    QUERY_QUEUE_POP = 15,
    QUERY_QUEUE_LEN = 16,
    QUERY_LIST_KEYS = 17,
    QUERY_BARRIER = 18,
};

/* Why a connection is closed. */
enum refusal {
    REFUSAL_NONE,
    REFUSAL_STRANGER, /* it is no client of any store */
    REFUSAL_UNKNOWN,
    REFUSAL_TLS,
    REFUSAL_KEY,
    REFUSAL_VALUE,
    REFUSAL_ITEMS,
    REFUSAL_MEMORY,
    REFUSAL_NOT_A_NUMBER,
    REFUSAL_CONNECTIONS,
    REFUSAL_OTHER_HOST,
    REFUSAL_OTHER_USER,
    REFUSAL_LEFT, /* before its user could be looked up */
    REFUSAL_NO_NODE,
    REFUSAL_COUNT,
};

/* Zeroed for each request. It is kept while the bytes come, so that none is read twice. */
struct request {
    enum query query;
    size_t size;    /* at least this many bytes; exactly so many once all have come */
    size_t items;   /* keys, each with its values */
    size_t strings; /* whose lengths have been read */
    size_t end;     /* of the last of them, from the first field */
};

/* Starts zeroed, with `memory_limit` and `denied` set. It must stay in place. */
struct session {
    struct waiter waiter; /* first, so that a waiter is its session */
    size_t memory_limit;
    enum refusal denied; /* if set, it is refused once it has shown that it is a client */
    bool validated;
    enum refusal refusal; /* once it is set, send `output` if that is easy, and close */
    struct text output;   /* the caller sends it, and frees it */
    struct text input;    /* not run yet */
    struct request request;
    bool owes_wake;
    /* The strings of a reply that did not fit into `output`. NULL is an empty one. */
    struct value **strings;
    size_t string_count, strings_sent;
    size_t bytes_sent; /* of the next of them, with its length */
    size_t counted;    /* the bytes that it has added to the table's `used` */
};

/* Runs what is complete, until `output` is full. Call it when bytes come, and with none when
 * `output` was sent or the session was woken. Returns whether it stopped with more to send. */
bool session_run(struct session *session, struct span bytes);
/* A session whose wait another's request has ended, or NULL. */
struct session *session_next_woken(void);
void session_close(struct session *session);
