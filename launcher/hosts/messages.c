#include "launcher/hosts/messages.h"

#define SECONDS_FOR_OTHERS 0.5
#define SECONDS_REMEMBERED 60 /* a host that says it later than that says something new */

struct host_message {
    json_t *news;
    struct numbers nodes;
    double due;
    bool is_printed;
};

void hosts_describe(struct text *text, const struct host_list *list, const struct numbers *nodes)
{
    const char *separator = "";
    for (size_t node = 0; node < list->count; node++) {
        if (!numbers_has(nodes, (int)node))
            continue;
        text_printf(text, "%s%s", separator, list->items[node].name);
        separator = ",";
    }
}

void host_messages_add(struct host_messages *messages, int node, json_t *news, bool waits)
{
    FOR_EACH (earlier, *messages) {
        if (json_equal(earlier->news, news) && !numbers_has(&earlier->nodes, node)) {
            numbers_add(&earlier->nodes, node);
            return;
        }
    }
    struct host_message *message = APPEND(messages->items, messages->count);
    message->news = json_incref(news);
    message->due = clock_now() + (waits ? SECONDS_FOR_OTHERS : 0);
    numbers_add(&message->nodes, node);
}

void host_messages_print(struct host_messages *messages, const struct host_list *list, bool all)
{
    FOR_EACH (message, *messages) {
        bool is_from_all = message->nodes.count == list->count;
        if (message->is_printed)
            continue;
        if (!all && !is_from_all && clock_now() < message->due)
            break;
        enum style style = (enum style)MIN(STYLE_BAD, MAX(0, field_int(message->news, "style")));
        AUTO_TEXT struct text text = {0};
        if (!is_from_all && style != STYLE_BAD) /* a failure report names the hosts itself */
            hosts_describe(&text, list, &message->nodes);
        text_item(&text, ": ", "%s", field_text(message->news, "say"));
        say_as(VERBOSITY_QUIET, style, text.data);
        message->is_printed = true;
    }
    struct host_message *oldest = messages->items;
    while (messages->count && oldest->is_printed &&
           clock_now() > oldest->due + SECONDS_REMEMBERED) {
        json_decref(oldest->news);
        numbers_free(&oldest->nodes);
        memmove(oldest, oldest + 1, --messages->count * sizeof *oldest);
    }
}
