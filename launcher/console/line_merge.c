#include "launcher/console/line_merge.h"

static size_t until_line_end(const char *bytes, size_t length)
{
    size_t i = 0;
    while (i < length && bytes[i] != '\n' && bytes[i] != '\r')
        i++;
    return i;
}

void line_merge_add(struct line_merge *line_merge, struct text *out, struct source *source,
                    const char *bytes, size_t length)
{
    const char *end = bytes + length;
    size_t prefix_length = strlen(source->prefix);
    if (length && line_merge->open != source && source->mid_line && *bytes == '\n') {
        bytes++; /* another source has already ended that line */
        source->mid_line = false;
    }
    if (bytes == end)
        return;
    if (line_merge->open != source) {
        /* Progress bars draw over each other, as on a shared terminal, and do not pile up. */
        if (line_merge->open && !(line_merge->is_bar && *bytes == '\r'))
            text_add(out, "\n", 1);
        *line_merge = (struct line_merge){.at_line_start = true};
    }
    while (bytes < end) {
        size_t plain = until_line_end(bytes, (size_t)(end - bytes));
        int ending = bytes + plain < end ? (unsigned char)bytes[plain] : '\0';
        if (line_merge->at_line_start && (plain || (ending == '\n' && !line_merge->open)))
            text_add(out, source->prefix, prefix_length);
        text_add(out, bytes, plain + (ending != '\0'));
        bytes += plain + (ending != '\0');
        line_merge->at_line_start = ending != '\0';
        line_merge->is_bar = ending == '\r' || (line_merge->is_bar && ending != '\n');
        line_merge->open = ending == '\n' ? NULL : source;
    }
    source->mid_line = line_merge->open != NULL;
}
