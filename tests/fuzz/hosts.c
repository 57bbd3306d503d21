/* What --hosts reads: the list, the hostfile, and what comes through ssh. */
#include "launcher/cluster/frame.h"
#include "launcher/config/host_list.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

/* No name can become an option of ssh, or words of the shell that runs its ProxyCommand. */
static void require_plain_hosts(struct host_list *hosts, char *problem)
{
    REQUIRE(problem || hosts->count);
    for (size_t i = 0; !problem && i < hosts->count; i++) {
        const char *name = hosts->items[i].name;
        REQUIRE(*name && *name != '-' && !strstr(name, "@-") && hosts->items[i].slots >= 0);
        REQUIRE(!strpbrk(name, " \t\r\n'\"`$;&|<>()*?\\"));
    }
    free(problem);
    host_list_free(hosts);
}

/* The first line is a list, and the others are a hostfile. */
TARGET(hosts)
{
    const char *end = strchrnul(text, '\n');
    AUTO_FREE char *typed = xformat("%.*s", (int)(end - text), text);
    struct host_list listed = {0};
    require_plain_hosts(&listed, host_list_parse(&listed, typed));
    struct host_list saved = {0};
    require_plain_hosts(&saved, host_list_parse_file(&saved, end));
}

/* Gives each frame's kind and body. */
static struct text read_frames(const char *bytes, size_t size, size_t piece)
{
    AUTO_TEXT struct text unread = {0};
    struct text taken = {0};
    struct frame frame = {0};
    for (size_t at = 0; at < size; at += piece) {
        text_add(&unread, bytes + at, MIN(piece, size - at));
        while (frame_take(&unread, &frame)) {
            text_add(&taken, &(char){(char)frame.kind}, 1);
            text_add(&taken, frame.body.data, frame.body.length);
        }
    }
    return taken;
}

static bool same_bytes(const char *one, const char *other, size_t length)
{
    return !length || memcmp(one, other, length) == 0;
}

TARGET(frames)
{
    /* It does not matter how the network cuts a stream up. */
    AUTO_TEXT struct text whole = read_frames(text, size, size);
    AUTO_TEXT struct text cut = read_frames(text, size, 1 + size % 7);
    REQUIRE(whole.length == cut.length && same_bytes(whole.data, cut.data, cut.length));

    /* A rank's output cannot pass for a frame. */
    AUTO_TEXT struct text sent = {0};
    text_printf(&sent, "Welcome");
    frame_add(&sent, FRAME_STDOUT, text, size);
    AUTO_TEXT struct text output = read_frames(sent.data, sent.length, 5);
    REQUIRE(output.length == 1 + size && same_bytes(output.data + 1, text, size));
}
