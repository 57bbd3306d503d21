#include "rendezvous/resolver.h"

#include <netdb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

struct lookup {
    atomic_int owners;
    atomic_bool done;
    char *name;
    struct resolved result;
};

void lookup_drop(struct lookup **lookup)
{
    if (*lookup && atomic_fetch_sub(&(*lookup)->owners, 1) == 1) {
        free((*lookup)->name);
        free(*lookup);
    }
    *lookup = NULL;
}

static void *resolve(void *context)
{
    struct lookup *lookup = context;
    struct resolved *result = &lookup->result;
    struct addrinfo *found = NULL;
    int code =
        getaddrinfo(lookup->name, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    result->problem = gai_strerror(code);
    for (const struct addrinfo *entry = code ? NULL : found;
         entry && result->count < COUNT_OF(result->addresses); entry = entry->ai_next)
        result->addresses[result->count++] = address_from(entry->ai_addr);
    if (code == 0)
        freeaddrinfo(found);
    lookup->done = true;
    lookup_drop(&lookup);
    return NULL;
}

struct lookup *lookup_start(const char *name)
{
    struct lookup *lookup = xcalloc(1, sizeof *lookup);
    lookup->name = xstrdup(name);
    lookup->result.addresses[0] = address_parse(name);
    lookup->result.count = lookup->result.addresses[0].any.sa_family != AF_UNSPEC;
    lookup->result.problem = "no thread could be started to look it up";
    lookup->owners = 2;
    pthread_t thread;
    if (lookup->result.count || pthread_create(&thread, NULL, resolve, lookup) != 0) {
        lookup->owners = 1;
        lookup->done = true;
    } else {
        pthread_detach(thread);
    }
    return lookup;
}

const struct resolved *lookup_result(const struct lookup *lookup)
{
    return lookup && lookup->done ? &lookup->result : NULL;
}
