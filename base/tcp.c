#include "base/tcp.h"

#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>

#define OPEN_FOR_SENDING (1U << 1 | 1U << 8) /* ESTABLISHED and CLOSE_WAIT */

static struct tcp_socket parse_connection(struct nlmsghdr *header)
{
    struct inet_diag_msg *message = NLMSG_DATA(header);
    struct tcp_info info = {0}; /* the kernel's may be shorter or longer */
    ssize_t left = (ssize_t)NLMSG_PAYLOAD(header, sizeof *message);
    for (struct rtattr *field = (void *)(message + 1); RTA_OK(field, left);
         field = RTA_NEXT(field, left))
        if (field->rta_type == INET_DIAG_INFO)
            memcpy(&info, RTA_DATA(field), MIN(RTA_PAYLOAD(field), sizeof info));
    return (struct tcp_socket){.inode = message->idiag_inode,
                               .user = message->idiag_uid,
                               .local_port = ntohs(message->id.idiag_sport),
                               .remote_port = ntohs(message->id.idiag_dport),
                               .sent = (double)info.tcpi_bytes_acked,
                               .received = (double)info.tcpi_bytes_received,
                               .idle = info.tcpi_last_data_sent / 1e3};
}

void tcp_find(struct tcp_socket **found, size_t *count, int family,
              const struct inet_diag_sockid *id)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 request;
    } question = {
        {.nlmsg_len = sizeof question,
         .nlmsg_type = SOCK_DIAG_BY_FAMILY,
         .nlmsg_flags = NLM_F_REQUEST},
        {.sdiag_family = (uint8_t)family,
         .sdiag_protocol = IPPROTO_TCP,
         .idiag_ext = 1 << (INET_DIAG_INFO - 1),
         .idiag_states = OPEN_FOR_SENDING},
    };
    if (id)
        question.request.id = *id;
    else
        question.header.nlmsg_flags |= NLM_F_DUMP;
    static int fd = -1; /* it is kept, since the store asks about each of its clients */
    if (fd < 0)
        fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    if (fd < 0 || send(fd, &question, sizeof question, 0) < 0)
        return;
    _Alignas(struct nlmsghdr) char bytes[32768];
    for (ssize_t left; (left = recv(fd, bytes, sizeof bytes, 0)) > 0;) {
        for (struct nlmsghdr *header = (void *)bytes; NLMSG_OK(header, left);
             header = NLMSG_NEXT(header, left)) {
            if (header->nlmsg_type != SOCK_DIAG_BY_FAMILY)
                return;
            *APPEND(*found, *count) = parse_connection(header);
            if (id)
                return;
        }
    }
}
