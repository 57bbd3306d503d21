#include "launcher/cluster/frame.h"

#define MARK "\001gpulaunch"

enum { MARK_SIZE = sizeof MARK - 1, HEADER_SIZE = MARK_SIZE + sizeof "k0000000" - 1 };

void frame_add(struct text *out, enum frame_kind kind, const char *bytes, size_t length)
{
    text_printf(out, MARK "%c%07zx", kind, length);
    text_add(out, or_empty(bytes), length);
}

void frame_add_json(struct text *out, enum frame_kind kind, json_t *value)
{
    AUTO_FREE char *line = encode_line(value);
    json_decref(value);
    frame_add(out, kind, line, strlen(line));
}

bool frame_take(struct text *unread, struct frame *frame)
{
    text_free(&frame->body);
    if (unread->length < HEADER_SIZE)
        return false;
    const char *mark = memmem(unread->data, unread->length, MARK, MARK_SIZE);
    if (mark != unread->data)
        text_drop_front(unread, mark ? (size_t)(mark - unread->data) : unread->length - MARK_SIZE);
    if (unread->length < HEADER_SIZE)
        return false;
    size_t length = strtoul(make_label("0%.7s", unread->data + MARK_SIZE + 1).text, NULL, 16);
    if (unread->length - HEADER_SIZE < length)
        return false;
    frame->kind = (unsigned char)unread->data[MARK_SIZE];
    text_add(&frame->body, unread->data + HEADER_SIZE, length);
    text_drop_front(unread, HEADER_SIZE + length);
    return true;
}
