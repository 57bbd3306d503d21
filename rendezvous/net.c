#include "rendezvous/net.h"

#include "base/abstract_socket.h"
#include "base/file.h"
#include "base/host.h"
#include "base/parse.h"
#include "base/proc.h"

#include <ifaddrs.h>
#include <linux/filter.h>
#include <linux/if_addr.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netdb.h>

#define TRIES_FOR_A_FREE_PORT 20

/* Addresses. */

static socklen_t size_of(int family)
{
    return family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
}

/* An IPv4 address that arrived on an IPv6 socket becomes IPv4 again. */
static union address address_from(const struct sockaddr *raw)
{
    union address address = {.v6 = {0}};
    if (raw && (raw->sa_family == AF_INET || raw->sa_family == AF_INET6))
        memcpy(&address, raw, size_of(raw->sa_family));
    if (address.any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr))
        return address;
    return (union address){
        .v4 = {AF_INET, address.v6.sin6_port, {address.v6.sin6_addr.s6_addr32[3]}, {0}}};
}

static struct resolved look_up(const char *name, int flags)
{
    struct addrinfo *found = NULL;
    struct addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
    struct resolved result = {.problem = gai_strerror(getaddrinfo(name, NULL, &hints, &found))};
    for (struct addrinfo *at = found; at && result.count < COUNT_OF(result.addresses);
         at = at->ai_next)
        result.addresses[result.count++] = address_from(at->ai_addr);
    if (found)
        freeaddrinfo(found);
    return result;
}

union address address_parse(const char *numeric)
{
    return look_up(numeric, AI_NUMERICHOST).addresses[0];
}

union address address_near(int socket)
{
    union address raw = {.v6 = {0}};
    (void)getsockname(socket, &raw.any, &(socklen_t){sizeof raw});
    return address_from(&raw.any);
}

union address address_far(int socket)
{
    union address raw = {.v6 = {0}};
    /* SO_PEERNAME needs no live connection. It takes no length above the address's. */
    if (getpeername(socket, &raw.any, &(socklen_t){sizeof raw}) < 0 &&
        getsockopt(socket, SOL_SOCKET, SO_PEERNAME, &raw, &(socklen_t){sizeof raw.v6}) < 0)
        getsockopt(socket, SOL_SOCKET, SO_PEERNAME, &raw, &(socklen_t){sizeof raw.v4});
    return address_from(&raw.any);
}

struct label address_text(const union address *address)
{
    struct label label = {""};
    getnameinfo(&address->any, size_of(address->any.sa_family), label.text, sizeof label.text, NULL,
                0, NI_NUMERICHOST);
    return label;
}

struct label address_without_zone(const union address *address)
{
    struct label label = address_text(address);
    *strchrnul(label.text, '%') = '\0';
    return label;
}

char *address_describe_route(const union address *client, const union address *server)
{
    return xformat("%s %d %s %d", address_without_zone(client).text, ntohs(client->v6.sin6_port),
                   address_without_zone(server).text, ntohs(server->v6.sin6_port));
}

bool address_equal(const union address *a, const union address *b)
{
    return a->any.sa_family &&
           same_text(address_without_zone(a).text, address_without_zone(b).text);
}

bool address_is_public(const union address *address)
{
    return address->any.sa_family && !is_one_of(address_text(address).text, "127.* 0.0.0.0 ::1 ::");
}

bool address_is_local(const union address *address)
{
    return !address_is_public(address) || *interface_of(address).text;
}

bool address_is_temporary(const union address *address)
{
    if (address->any.sa_family != AF_INET6)
        return false;
    AUTO_TEXT struct text digits = {0};
    FOR_ARRAY (byte, address->v6.sin6_addr.s6_addr, COUNT_OF(address->v6.sin6_addr.s6_addr))
        text_printf(&digits, "%02x", *byte);
    AUTO_FREE char *table = file_read("/proc/net/if_inet6");
    AUTO_STRV struct strv fields = strv_split(strstr(or_empty(table), digits.data), " \n");
    enum { FLAGS = 4 };
    return fields.count > FLAGS && (strtoul(fields.items[FLAGS], NULL, 16) & IFA_F_TEMPORARY);
}

/* SO_REUSEADDR has two reasons. The last job's connections may linger in TIME_WAIT. And the kernel
 * may give a socket that connects the very port that a launcher here is about to listen on. */
static int open_socket(int family, int flags)
{
    int fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    if (fd >= 0)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return fd;
}

int address_dial(union address address, int port)
{
    address.v6.sin6_port = htons((uint16_t)port);
    int fd = open_socket(address.any.sa_family, SOCK_NONBLOCK);
    if (fd >= 0 && connect(fd, &address.any, size_of(address.any.sa_family)) < 0 &&
        errno != EINPROGRESS)
        close_at(&fd);
    return fd;
}

/* Names. */

char *endpoint_parse(const char *text, int *port)
{
    if (starts_with(text, "tcp://"))
        text += strlen("tcp://");
    const char *end = strchrnul(text, ':');
    const char *rest = end;
    if (*text == '[') {
        end = strchr(++text, ']');
        if (!end)
            return NULL;
        rest = end + 1;
    } else if (*end && strchr(end + 1, ':')) {
        return xstrdup(text);
    }
    if (*rest && (*rest != ':' || !parse_int(rest + 1, 0, 65535, port)))
        return NULL;
    return xstrndup(text, (size_t)(end - text));
}

static void resolve(void *call)
{
    struct resolver *resolver = call;
    resolver->result = look_up(resolver->name, 0);
}

struct resolver *resolver_start(const char *name)
{
    size_t size = strlen(name) + 1;
    struct resolver *resolver = xcalloc(1, sizeof *resolver + size);
    memcpy(resolver->name, name, size);
    resolver->call.work = resolve;
    resolver->result = look_up(name, AI_NUMERICHOST);
    if (!resolver->result.count && !blocking_start(&resolver->call))
        resolver->result.problem = "no thread could be started to look it up";
    return resolver;
}

const struct resolved *resolver_result(struct resolver *resolver)
{
    return resolver && blocking_wait(&resolver->call, 0) ? &resolver->result : NULL;
}

void resolver_drop(struct resolver **resolver)
{
    blocking_drop(*resolver);
    *resolver = NULL;
}

/* Interfaces. */

struct own_address {
    struct label interface;
    union address address;
    bool is_running;
};

/* The array ends in an entry with no name and no address. */
static struct own_address *list_own_addresses(void)
{
    struct own_address *list = NULL;
    size_t count = 0;
    struct ifaddrs *all = NULL;
    getifaddrs(&all);
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        union address address = address_from(entry->ifa_addr);
        if (address.any.sa_family)
            *APPEND(list, count) = (struct own_address){make_label("%s", entry->ifa_name), address,
                                                        entry->ifa_flags & IFF_RUNNING};
    }
    freeifaddrs(all);
    return grow_by_one(list, count, sizeof *list);
}

struct strv interface_list(void)
{
    struct strv names = strv_copy(NULL);
    AUTO_FREE struct own_address *list = list_own_addresses();
    for (const struct own_address *own = list; *own->interface.text; own++) {
        bool is_usable = own->address.any.sa_family == AF_INET || address_is_public(&own->address);
        if (own->is_running && is_usable && !strv_has(&names, own->interface.text))
            strv_add(&names, own->interface.text);
    }
    return names;
}

char *interface_all_addresses(void)
{
    struct text lines = {0};
    AUTO_FREE struct own_address *list = list_own_addresses();
    for (const struct own_address *own = list; *own->interface.text; own++)
        text_item(&lines, "\n", "%s", address_without_zone(&own->address).text);
    return text_take(&lines);
}

struct label interface_of(const union address *address)
{
    AUTO_FREE struct own_address *list = list_own_addresses();
    const struct own_address *own = list;
    while (*own->interface.text && !address_equal(&own->address, address))
        own++;
    return own->interface;
}

union address interface_address(const char *name)
{
    AUTO_FREE struct own_address *list = list_own_addresses();
    const struct own_address *own = list;
    while (*own->interface.text && !same_text(name, own->interface.text))
        own++;
    return own->address;
}

bool interface_is_local(const char *host)
{
    if (strcasecmp(host, "localhost") == 0 || strcasecmp(host, host_name()) == 0)
        return true;
    union address address = address_parse(host);
    return address.any.sa_family && address_is_local(&address);
}

bool interface_matches(const char *pattern, const char *name)
{
    bool exclude = *pattern == '^';
    pattern += exclude;
    bool exact = *pattern == '=';
    AUTO_STRV struct strv entries = strv_split(pattern + exact, ",");
    bool listed = entries.count == 0;
    FOR_EACH (word, entries) {
        AUTO_FREE char *entry = copy_until(*word, ":"); /* NCCL reads a port after it */
        listed |= *entry && (exact ? same_text(name, entry) : starts_with(name, entry));
    }
    return listed != exclude;
}

const char *interface_first_match(const char *pattern, const struct strv *names)
{
    FOR_EACH (name, *names)
        if (interface_matches(pattern, *name))
            return *name;
    return NULL;
}

const char *interface_nccl_choice(const char *pattern, const struct strv *names)
{
    static const char *const defaults[] = {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"};
    if (strlen(pattern) > 1) /* NCCL ignores a value of one character */
        return interface_first_match(pattern, names);
    const char *name = NULL;
    for (size_t i = 0; i < COUNT_OF(defaults) && !name; i++)
        name = interface_first_match(defaults[i], names);
    return name;
}

/* This goes by name, because sysfs also calls a bond, a VLAN and a pod's own eth0 virtual. */
bool interface_is_virtual(const char *name)
{
    return is_one_of(name, "lo docker* veth* br-* virbr* cni* flannel* cali* cilium* lxc* lxd* "
                           "podman* kube-* nodelocaldns* tun* tap* dummy* vmnet* vboxnet*");
}

/* Ports. */

/* Binding to 127.0.0.1 would shut out a rank that uses this host's name. A socket filter needs no
 * privilege, and stays in force when PyTorch's server takes the socket. What this host sends to
 * itself comes through the loopback device, except in a VRF and in WSL's mirrored network. */
static void serve_only_this_host(int fd)
{
#define LOAD(size, offset) BPF_STMT(BPF_LD | (size) | BPF_ABS, (uint32_t)(offset))
    static struct sock_filter program[] = {
        LOAD(BPF_W, SKF_AD_OFF + SKF_AD_HATYPE),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARPHRD_LOOPBACK, 8, 0),
        LOAD(BPF_B, SKF_NET_OFF), /* the version of IP is in its upper half */
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 4),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 4, 0, 4),
        LOAD(BPF_W, SKF_NET_OFF + 12), /* IPv4's source */
        BPF_STMT(BPF_MISC | BPF_TAX, 0),
        LOAD(BPF_W, SKF_NET_OFF + 16), /* and its destination */
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_X, 0, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, 0),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
    };
#undef LOAD
    const struct sock_fprog filter = {COUNT_OF(program), program};
    setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter);
}

void port_serve_all_hosts(int socket)
{
    setsockopt(socket, SOL_SOCKET, SO_DETACH_FILTER, &(int){0}, sizeof(int));
}

static bool bind_family(struct port *port, sa_family_t family, int number)
{
    AUTO_CLOSE int fd = open_socket(family, 0);
    union address address = {.v6 = {.sin6_family = family, .sin6_port = htons((uint16_t)number)}};
    if (family == AF_INET6 && setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int)) < 0)
        return false;
    if (fd < 0 || bind(fd, &address.any, size_of(family)) < 0)
        return false;
    port->number = ntohs(address_near(fd).v6.sin6_port);
    if (port->this_host_only)
        serve_only_this_host(fd);
    port->socket = take_fd(&fd);
    return true;
}

static int lock_port(int number)
{
    return abstract_bind(make_label("port/%d", number).text);
}

/* Replaces the port's socket, and takes its lock unless it has that. */
static bool take_port(struct port *port, int number, bool listening)
{
    shutdown(port->socket, SHUT_RDWR); /* a child may still have a copy */
    close_at(&port->socket);
    if (!bind_family(port, AF_INET6, number) &&
        (errno == EADDRINUSE || !bind_family(port, AF_INET, number)))
        return false;
    if (port->lock < 0)
        port->lock = lock_port(port->number);
    bool is_another_jobs = port->lock < 0 && errno == EADDRINUSE;
    if (is_another_jobs || (listening && listen(port->socket, PORT_BACKLOG) < 0))
        close_at(&port->socket);
    return port->socket >= 0;
}

int port_reserve(struct port *port, int number, bool listening, struct error *err)
{
    if (!number || number != port->number)
        port_release(port);
    for (int tries = number ? 1 : TRIES_FOR_A_FREE_PORT; tries > 0; tries--) {
        if (take_port(port, number, listening))
            return 0;
        port_release(port);
    }
    int cause = errno;
    error_set(err, EXIT_SETUP, "cannot open a TCP port for the ranks to meet on: %s",
              strerror(cause));
    errno = cause;
    return -1;
}

void port_hold(struct port *port)
{
    if (port->lock >= 0 || port->socket >= 0)
        take_port(port, port->number, true);
}

bool port_has_pending_connection(const struct port *port)
{
    return poll(&(struct pollfd){.fd = port->socket, .events = POLLIN}, 1, 0) == 1;
}

void port_release(struct port *port)
{
    close_at(&port->socket);
    close_at(&port->lock);
}

bool port_describe_user(struct text *text, int number)
{
    AUTO_TEXT struct text table = {0}; /* a busy host's has no useful limit on its size */
    file_read_into(&table, "/proc/net/tcp", SIZE_MAX);
    file_read_into(&table, "/proc/net/tcp6", SIZE_MAX);
    AUTO_STRV struct strv lines = strv_split(table.data, "\n");
    FOR_EACH (line, lines) {
        AUTO_STRV struct strv row = strv_split(*line, " ");
        enum { LOCAL = 1, UID = 7, INODE = 9 };
        if (row.count <= INODE || !strstr(row.items[LOCAL], make_label(":%04X", number).text) ||
            same_text(row.items[INODE], "0"))
            continue;
        AUTO_NUMBERS struct numbers all = proc_all();
        FOR_EACH (pid, all) {
            if (proc_has_open(*pid, make_label("socket:?%s?", row.items[INODE]).text)) {
                proc_describe(text, *pid, true);
                return true;
            }
        }
        text_printf(text, "a process of uid %s", row.items[UID]);
        return true;
    }
    return false;
}

char *port_describe_failure(int number)
{
    if (errno != EADDRINUSE)
        return xformat("port %d cannot be used (%s)", number, strerror(errno));
    AUTO_TEXT struct text user = {0};
    /* A socket that is only bound is in neither table. */
    if (!port_describe_user(&user, number)) {
        AUTO_CLOSE int lock = lock_port(number);
        text_printf(&user,
                    lock < 0 ? "another gpulaunch job" : "a process that is not listening yet");
    }
    return xformat("port %d is in use by %s", number, user.data);
}
