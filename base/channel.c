#include "base/channel.h"

#include <sys/socket.h>

int channel_send(int fd, json_t *message)
{
    AUTO_FREE char *line = encode_line(message);
    json_decref(message);
    size_t length = strlen(line);
    return send(fd, line, length, MSG_NOSIGNAL) == (ssize_t)length ? 0 : -1;
}

void channel_announce(const char *stage)
{
    channel_send(CHANNEL_FD, json_pack("{ss}", "stage", stage));
}

int channel_fill(struct channel *channel)
{
    char bytes[65536]; /* with less, the store's large values need many more turns of the loop */
    ssize_t length = read(channel->fd, bytes, sizeof bytes);
    if (length < 0)
        return errno == EAGAIN || errno == EINTR ? -1 : 0;
    text_add(&channel->unread, bytes, (size_t)length);
    return (int)length;
}

json_t *channel_next(struct channel *channel)
{
    struct text *unread = &channel->unread;
    const char *end;
    while ((end = memchr(text_get(unread), '\n', unread->length))) {
        size_t length = (size_t)(end - unread->data);
        bool whole = length <= CHANNEL_LINE_MAX;
        json_t *message = whole ? json_loadb(unread->data, length, JSON_ALLOW_NUL, NULL) : NULL;
        bool is_not_json = whole && length && !message;
        if (is_not_json && channel->other_lines)
            text_add(channel->other_lines, unread->data, length + 1);
        text_drop_front(unread, length + 1);
        if (json_is_object(message))
            return message;
        json_decref(message);
    }
    if (unread->length > CHANNEL_LINE_MAX) /* enough is kept to show that the line is too long */
        text_drop_front(unread, unread->length - CHANNEL_LINE_MAX - 1);
    return NULL;
}

json_t *channel_request(void)
{
    static struct channel channel = {.fd = CHANNEL_FD};
    json_t *message;
    while (!(message = channel_next(&channel)))
        if (channel_fill(&channel) == 0)
            return NULL;
    return message;
}

void channel_close(struct channel *channel)
{
    close_at(&channel->fd);
    text_free(&channel->unread);
}
