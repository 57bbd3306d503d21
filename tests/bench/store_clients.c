/* store_clients PORT COUNT: that many clients of a store connect, set a key, wait for the next
 * one's, and pass a barrier. Prints the seconds that it took. Python would be slower than either
 * server. */
#include "rendezvous/store/request.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/resource.h>

struct message {
    char bytes[128];
    size_t length;
};

static void require(bool condition, const char *step)
{
    if (condition)
        return;
    perror(step);
    exit(1);
}

static void add(struct message *message, const void *bytes, size_t length)
{
    memcpy(message->bytes + message->length, bytes, length);
    message->length += length;
}

static void add_number(struct message *message, uint64_t number)
{
    add(message, &number, sizeof number);
}

static void add_string(struct message *message, const char *name, int number)
{
    char text[32];
    size_t length = (size_t)snprintf(text, sizeof text, "/%s%d", name, number);
    add_number(message, length);
    add(message, text, length);
}

static void send_message(int fd, const struct message *message)
{
    require(write(fd, message->bytes, message->length) == (ssize_t)message->length, "write");
}

static void read_replies(const int *fds, int count)
{
    char reply = 1;
    for (int i = 0; i < count; i++)
        require(read(fds[i], &reply, 1) == 1 && reply == 0, "reply");
}

static int join(int port, int number, int next)
{
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)port),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(fd >= 0, "socket");
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* No TIME_WAIT, which would slow the search for a port in the next round. */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    require(connect(fd, (struct sockaddr *)&address, sizeof address) == 0, "connect");
    struct message message = {{QUERY_VALIDATE}, 1};
    add(&message, &(uint32_t){STORE_MAGIC}, sizeof(uint32_t));
    add(&message, &(char){QUERY_SET}, 1);
    add_string(&message, "rank", number);
    add_string(&message, "address", number);
    add(&message, &(char){QUERY_WAIT}, 1);
    add_number(&message, 1);
    add_string(&message, "rank", next);
    send_message(fd, &message);
    return fd;
}

int main(int argc, char **argv)
{
    static int fds[1 << 16];
    int count = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 0;
    require(count > 0 && count <= (int)COUNT_OF(fds), "usage: store_clients PORT COUNT");
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    struct message barrier = {{QUERY_BARRIER}, 1};
    add_string(&barrier, "barrier", 0);
    add_number(&barrier, (uint64_t)count);

    double began = clock_now();
    for (int i = 0; i < count; i++)
        fds[i] = join((int)strtol(argv[1], NULL, 10), i, (i + 1) % count);
    read_replies(fds, count);
    for (int i = 0; i < count; i++)
        send_message(fds[i], &barrier);
    read_replies(fds, count);
    printf("%f\n", clock_now() - began);
    fflush(stdout);
    getchar(); /* the connections stay until the server's CPU time has been read */
    return 0;
}
