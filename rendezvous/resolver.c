#include "rendezvous/resolver.h"

#include "base/task.h"

#include <netdb.h>

struct resolver {
    struct task *task; /* NULL if the result was known at once */
    struct resolved result;
    char name[];
};

static void resolve(void *context)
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
}

struct resolver *resolver_start(const char *name)
{
    struct resolver *resolver = xcalloc(1, sizeof *resolver + strlen(name) + 1);
    memcpy(resolver->name, name, strlen(name) + 1);
    resolver->result.addresses[0] = address_parse(name);
    resolver->result.count = resolver->result.addresses[0].any.sa_family != AF_UNSPEC;
    resolver->result.problem = "no thread could be started to look it up";
    resolver->task = resolver->result.count ? NULL : task_start(resolve, resolver);
    return resolver;
}

const struct resolved *resolver_result(const struct resolver *resolver)
{
    return resolver && (!resolver->task || task_wait(resolver->task, 0)) ? &resolver->result : NULL;
}

void resolver_drop(struct resolver **resolver)
{
    if (*resolver && (*resolver)->task)
        task_drop(&(*resolver)->task, free);
    else
        free(*resolver);
    *resolver = NULL;
}
