#include "rendezvous/interface.h"

#include "base/text.h"

#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static bool is_usable(const struct ifaddrs *entry)
{
    if (!entry->ifa_addr || !(entry->ifa_flags & IFF_RUNNING))
        return false;
    const struct sockaddr_in6 *v6 = (const void *)entry->ifa_addr;
    return entry->ifa_addr->sa_family == AF_INET ||
           (entry->ifa_addr->sa_family == AF_INET6 && !IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr));
}

struct strv interface_list(void)
{
    struct strv names = strv_copy(NULL);
    struct ifaddrs *all;
    if (getifaddrs(&all) < 0)
        return names;
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
        if (is_usable(entry) && !strv_has(&names, entry->ifa_name))
            strv_add(&names, entry->ifa_name);
    freeifaddrs(all);
    return names;
}

bool interface_matches(const char *pattern, const char *name)
{
    bool exclude = *pattern == '^';
    pattern += exclude;
    bool exact = *pattern == '=';
    pattern += exact;
    AUTO_STRV struct strv entries = strv_split(pattern, ",");
    bool listed = entries.count == 0;
    for (size_t i = 0; i < entries.count; i++) {
        char *entry = entries.items[i];
        entry[strcspn(entry, ":")] = '\0'; /* NCCL reads what follows as a port */
        listed |= *entry && (exact ? strcmp(name, entry) == 0 : starts_with(name, entry));
    }
    return listed != exclude;
}

size_t interface_count_matches(const char *pattern, const struct strv *names)
{
    size_t matches = 0;
    for (size_t i = 0; i < names->count; i++)
        matches += interface_matches(pattern, names->items[i]);
    return matches;
}

const char *interface_nccl_choice(const char *pattern, const struct strv *names)
{
    static const char *const defaults[] = {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"};
    bool given = strlen(pattern) > 1; /* NCCL ignores a value of one character */
    for (size_t step = 0; step < (given ? 1 : COUNT_OF(defaults)); step++)
        for (size_t i = 0; i < names->count; i++)
            if (interface_matches(given ? pattern : defaults[step], names->items[i]))
                return names->items[i];
    return NULL;
}

bool interface_is_local(const char *host)
{
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, sizeof own - 1);
    if (strcasecmp(host, "localhost") == 0 || strcasecmp(host, own) == 0)
        return true;
    struct addrinfo *address;
    if (getaddrinfo(host, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &address) != 0)
        return false;
    AUTO_CLOSE int fd = socket(address->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool local = fd >= 0 && bind(fd, address->ai_addr, address->ai_addrlen) == 0;
    freeaddrinfo(address);
    return local;
}
