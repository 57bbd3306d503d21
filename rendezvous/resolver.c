#include "rendezvous/resolver.h"

#include <netdb.h>
#include <pthread.h>
#include <stdatomic.h>

struct resolver {
    atomic_int owners;
    atomic_bool done;
    char *name;
    struct resolved result;
};

void resolver_drop(struct resolver **resolver)
{
    if (*resolver && atomic_fetch_sub(&(*resolver)->owners, 1) == 1) {
        free((*resolver)->name);
        free(*resolver);
    }
    *resolver = NULL;
}

static void *resolve(void *context)
{
    struct resolver *resolver = context;
    struct resolved *result = &resolver->result;
    struct addrinfo *found = NULL;
    int code =
        getaddrinfo(resolver->name, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    result->problem = gai_strerror(code);
    for (const struct addrinfo *entry = code ? NULL : found;
         entry && result->count < COUNT_OF(result->addresses); entry = entry->ai_next)
        result->addresses[result->count++] = address_from(entry->ai_addr);
    if (code == 0)
        freeaddrinfo(found);
    resolver->done = true;
    resolver_drop(&resolver);
    return NULL;
}

struct resolver *resolver_start(const char *name)
{
    struct resolver *resolver = xcalloc(1, sizeof *resolver);
    resolver->name = xstrdup(name);
    resolver->result.addresses[0] = address_parse(name);
    resolver->result.count = resolver->result.addresses[0].any.sa_family != AF_UNSPEC;
    resolver->result.problem = "no thread could be started to look it up";
    resolver->owners = 2;
    pthread_t thread;
    if (resolver->result.count || pthread_create(&thread, NULL, resolve, resolver) != 0) {
        resolver->owners = 1;
        resolver->done = true;
    } else {
        pthread_detach(thread);
    }
    return resolver;
}

const struct resolved *resolver_result(const struct resolver *resolver)
{
    return resolver && resolver->done ? &resolver->result : NULL;
}
