#include "launcher/stream.h"

#include "base/clock.h"
#include "base/file.h"
#include "launcher/console.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHUNK ((size_t)65536) /* also the most of one line that is held back or filtered */
#define TAIL ((size_t)8192)
/* print() writes its text and its newline apart. A prompt or a progress bar has no newline. */
#define HOLD_SECONDS 0.1

void stream_file_failed(struct stream_shared *shared)
{
    if (!shared->file_failed)
        say_warning("cannot write a log file: %s; the job goes on, and the logs will have gaps",
                    strerror(errno));
    shared->file_failed = true;
}

/* Every write is tried, since space may come back. */
static void store(struct stream_shared *shared, int file, const char *bytes, size_t length)
{
    if (file >= 0 && file_write_all(file, bytes, length) < 0)
        stream_file_failed(shared);
}

static void filter_line(struct stream *stream)
{
    const struct strv *texts = &stream->shared->filters[stream->console - 1];
    struct text *line = &stream->line;
    for (size_t i = 0; line->length && i < texts->count; i++) {
        if (memmem(line->data, line->length, texts->items[i], strlen(texts->items[i]))) {
            AUTO_TEXT struct text copy = {0};
            text_printf(&copy, "%s", stream->prefix);
            text_add(&copy, line->data, line->length - (line->data[line->length - 1] == '\n'));
            text_add(&copy, "\n", 1);
            store(stream->shared, stream->shared->filtered[stream->console - 1], copy.data,
                  copy.length);
            break;
        }
    }
    line->length = 0;
}

static void filter(struct stream *stream, const char *bytes, size_t length)
{
    while (length && stream->shared->filters[stream->console - 1].count) {
        const char *newline = memchr(bytes, '\n', length);
        size_t piece = newline ? (size_t)(newline - bytes) + 1 : length;
        text_add(&stream->line, bytes, piece);
        if (newline || stream->line.length >= CHUNK)
            filter_line(stream);
        bytes += piece;
        length -= piece;
    }
}

/* With no file, the console is the only copy, so the rank waits for it, as it would uncaptured. */
static bool deliver(struct stream *stream, size_t length, enum outlet_manner manner)
{
    while (!outlet_write(stream->console, &stream->source, stream->held.data, length, manner)) {
        if (stream->file >= 0)
            return false;
        if (atomic_load(&stream->shared->finishing))
            return outlet_write(stream->console, &stream->source, stream->held.data, length,
                                OUTLET_RESERVE);
        usleep(20000);
    }
    return true;
}

static void show(struct stream *stream, size_t length, enum outlet_manner manner)
{
    if (length && !deliver(stream, length, manner)) {
        if (!stream->shared->dropped && stream->file >= 0)
            say_warning("the console is not being read, so some teed output is left out of it; the "
                        "log files get everything");
        stream->shared->dropped += length;
    }
    text_drop_front(&stream->held, length);
}

static void tee(struct stream *stream, const char *bytes, size_t length, enum outlet_manner manner)
{
    const char *newline = memrchr(bytes, '\n', length);
    size_t unfinished =
        newline ? (size_t)(bytes + length - newline) - 1 : stream->held.length + length;
    if (newline || !stream->held.length)
        stream->held_since = clock_now();
    text_add(&stream->held, bytes, length);
    show(stream, stream->held.length - (unfinished < CHUNK ? unfinished : 0), manner);
    filter(stream, bytes, length);
}

static void keep_tail(struct text *tail, const char *bytes, size_t length)
{
    size_t kept = length < TAIL ? length : TAIL;
    text_add(tail, bytes + length - kept, kept);
    if (tail->length > 2 * TAIL)
        text_drop_front(tail, tail->length - TAIL);
}

bool stream_read(struct stream *stream, enum outlet_manner manner)
{
    char bytes[CHUNK];
    ssize_t length = stream->pipe < 0 ? -1 : read(stream->pipe, bytes, sizeof bytes);
    if (length == 0)
        stream_end(stream);
    if (length <= 0)
        return false;
    store(stream->shared, stream->file, bytes, (size_t)length);
    keep_tail(&stream->tail, bytes, (size_t)length);
    if (stream->teed)
        tee(stream, bytes, (size_t)length, manner);
    return true;
}

double stream_release(struct stream *stream, double now)
{
    /* We may have been the slow one, and the rest of the line be waiting in the pipe. */
    if (stream->held.length && now >= stream->held_since + HOLD_SECONDS)
        stream_read(stream, OUTLET_PATIENT);
    if (stream->held.length && now >= stream->held_since + HOLD_SECONDS)
        show(stream, stream->held.length, OUTLET_PATIENT);
    return stream->held.length ? stream->held_since + HOLD_SECONDS : INFINITY;
}

void stream_end(struct stream *stream)
{
    if (stream->held.length || stream->source.mid_line)
        text_add(&stream->held, "\n", 1);
    show(stream, stream->held.length, OUTLET_AT_ONCE);
    filter_line(stream);
    close_at(&stream->pipe);
    close_at(&stream->file);
}

void stream_free(struct stream *stream)
{
    free(stream->prefix);
    text_free(&stream->held);
    text_free(&stream->line);
    text_free(&stream->tail);
}
