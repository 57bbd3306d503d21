#include "rendezvous/link.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#define MOST_UNSENT (4 * WIRE_MESSAGE_MAX)
#define LONGEST_PAUSE 5 /* seconds; in an outage, the link ends if we are frozen this long */
#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44
#endif

static void end(struct link *link, int error)
{
    if (!link->ended)
        link->error = error;
    link->ended = true;
}

/* TCP would give up after a quarter of an hour, even while the ranks train on. */
static void set_user_timeout(struct link *link, double seconds)
{
    if (link->user_timeout != seconds)
        setsockopt(link->fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
                   &(int){(int)fmin(INT_MAX, seconds * 1000)}, sizeof(int));
    link->user_timeout = seconds;
}

static void flush(struct link *link)
{
    struct text *out = &link->wire.out;
    int unacknowledged = 1;
    if (out->length && ioctl(link->fd, SIOCOUTQ, &unacknowledged) == 0 && !unacknowledged) {
        link->clean_at = clock_now();
        set_user_timeout(link, INFINITY);
    }
    ssize_t sent = out->length ? send(link->fd, out->data, out->length, MSG_NOSIGNAL) : 0;
    if (sent >= 0) {
        text_drop_front(out, (size_t)sent);
    } else if (errno != EAGAIN && errno != EINTR) {
        /* Let the reader end it, after the remaining data. EPIPE follows a normal close. */
        link->error = link->error || errno == EPIPE ? link->error : errno;
        text_free(out);
    }
    if (out->length > MOST_UNSENT)
        end(link, ENOBUFS);
    if (link->wants_room != (out->length > 0)) {
        link->wants_room = out->length > 0;
        epoll_ctl(link->epoll, EPOLL_CTL_MOD, link->fd,
                  &(struct epoll_event){EPOLLIN | (out->length ? EPOLLOUT : 0), {link->tag}});
    }
}

struct link *link_open(int fd, int epoll, void *tag, bool is_endpoint, const char *secret)
{
    struct link *link = xcalloc(1, sizeof *link);
    *link = (struct link){.fd = fd, .epoll = epoll, .tag = tag, .clean_at = clock_now()};
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    set_user_timeout(link, INFINITY);
    link->resends_soon =
        setsockopt(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, &(int){1000}, sizeof(int)) == 0;
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {tag}}) < 0)
        end(link, errno);
    wire_open(&link->wire, is_endpoint, secret);
    flush(link);
    return link;
}

/* TCP doubles the time between retransmissions, so after a minute's outage it would resend only a
 * minute later. Before Linux 6.15, only TCP_USER_TIMEOUT can limit that time. */
void link_limit_backoff(struct link *link)
{
    double waited = clock_now() - link->clean_at;
    struct tcp_info info = {0};
    if (link->resends_soon || waited < LONGEST_PAUSE)
        return;
    getsockopt(link->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    set_user_timeout(link, info.tcpi_retransmits ? waited + LONGEST_PAUSE : INFINITY);
}

void link_pump(struct link *link)
{
    char bytes[65536];
    ssize_t length = link_is_broken(link) ? 0 : recv(link->fd, bytes, sizeof bytes, 0);
    if (length > 0)
        text_add(&link->wire.in, bytes, (size_t)length);
    else if (length == 0 || (errno != EAGAIN && errno != EINTR))
        end(link, length ? errno : link->error);
    flush(link);
}

json_t *link_next(struct link *link)
{
    bool shaking_hands = link->wire.state == WIRE_GREETING || link->wire.state == WIRE_PROVING;
    json_t *message = wire_next(&link->wire);
    if (shaking_hands)
        flush(link);
    return message;
}

void link_send(struct link *link, const char *kind, json_t *fields)
{
    json_auto_t *message = fields ? fields : json_object();
    json_object_set_new(message, "is", json_string(kind));
    if (!link || link_is_broken(link))
        return;
    if (!wire_send(&link->wire, message))
        end(link, EMSGSIZE);
    flush(link);
}

bool link_is_broken(const struct link *link)
{
    return link->ended || wire_fault(&link->wire);
}

char *link_describe_break(const struct link *link)
{
    if (wire_fault(&link->wire))
        return xstrdup(wire_fault(&link->wire));
    return link->error ? xformat("lost its connection (%s)", strerror(link->error))
                       : xstrdup("closed its connection: its launcher was killed, or gave up");
}

void link_close(struct link **link)
{
    if (!*link)
        return;
    /* A child between fork and exec would keep it in the set, and open. */
    epoll_ctl((*link)->epoll, EPOLL_CTL_DEL, (*link)->fd, NULL);
    shutdown((*link)->fd, SHUT_WR);
    close_at(&(*link)->fd);
    wire_close(&(*link)->wire);
    free_at(link);
}

char *silence_check(struct silence *silence, const struct rdzv_settings *rdzv, const char *name,
                    double now, double heard_at, double still)
{
    double seconds = now - heard_at;
    bool silent = seconds >= rdzv->silence;
    bool allowed = !rdzv_is_elastic(rdzv) && still >= 0;
    /* The link may be back by now, so a job that starts to stop gets a new full wait. */
    silence->allowed_at = allowed ? now : silence->allowed_at;
    allowed |= silence->allowed_at > heard_at && now < silence->allowed_at + rdzv->silence;
    silence->too_long = silent && (!allowed || fmin(seconds, fmax(0, still)) >= rdzv->link_timeout);
    if (silence->too_long)
        return xformat("has not answered for %s", show_duration(seconds).text);
    if (silence->warned == silent)
        return NULL;
    silence->warned = silent;
    if (!silent)
        return xformat("%s answers again", name);
    return xformat(
        "%s has not answered for %s; the job ends if this continues for %s and the ranks make no "
        "progress either",
        name, show_duration(seconds).text, show_duration(rdzv->link_timeout).text);
}
