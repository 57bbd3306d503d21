#include "launcher/ranks/stream.h"

#include "launcher/console/messages.h"
#include "launcher/console/writer.h"

#define CHUNK ((size_t)65536) /* also the most of one line that is held back or filtered */
#define TAIL ((size_t)8192)
/* print() writes its text and its newline separately. A prompt or a progress bar has no newline. */
#define HOLD_SECONDS 0.1

/* Warns only about the first failure among all of an attempt's files. */
static void warn_of_failed_file(struct stream_shared *shared, const struct log_file *file)
{
    if (!shared->file_failed)
        say_warning("cannot write '%s': %s; the job continues, and output that cannot be written "
                    "to the log files goes to the console",
                    file->path, strerror(errno));
    shared->file_failed = true;
}

/* Gives how much is stored. Every write is tried, since space may come back. */
static size_t store(struct stream_shared *shared, struct log_file *file, const char *bytes,
                    size_t length)
{
    size_t stored = file->path ? log_file_write(file, bytes, length) : 0;
    if (file->path && stored < length)
        warn_of_failed_file(shared, file);
    return stored;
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
            store(stream->shared, &stream->shared->filtered[stream->console - 1], copy.data,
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

/* If the console gets the only copy, a slow console blocks the rank, as without capture. */
static void show(struct stream *stream, size_t length)
{
    struct stream_shared *shared = stream->shared;
    for (bool taken = !length; !taken;) {
        enum write_mode mode = WRITE_COPY;
        if (stream->unstored)
            mode = atomic_load(&shared->finishing) ? WRITE_ONLY_COPY_NOW : WRITE_ONLY_COPY;
        taken = writer_write(stream->console, &stream->source, stream->held.data, length, mode);
        if (taken || stream->unstored)
            continue;
        if (!shared->dropped)
            say_warning("the console is too slow, so some teed output is left out of it; the log "
                        "files get everything");
        shared->dropped += length;
        break;
    }
    text_drop_front(&stream->held, length);
    stream->unstored &= stream->held.length || !stream->file.path;
}

static void tee_bytes(struct stream *stream, const char *bytes, size_t length)
{
    const char *newline = memrchr(bytes, '\n', length);
    size_t unfinished =
        newline ? (size_t)(bytes + length - newline) - 1 : stream->held.length + length;
    if (newline || !stream->held.length)
        stream->held_since = clock_now();
    text_add(&stream->held, bytes, length);
    show(stream, stream->held.length - (unfinished < CHUNK && !stream->raw ? unfinished : 0));
}

static void keep_tail(struct text *tail, const char *bytes, size_t length)
{
    size_t kept = length < TAIL ? length : TAIL;
    text_add(tail, bytes + length - kept, kept);
    if (tail->length > 2 * TAIL)
        text_drop_front(tail, tail->length - TAIL);
}

bool stream_read(struct stream *stream)
{
    char bytes[CHUNK];
    ssize_t result = stream->pipe < 0 ? -1 : read(stream->pipe, bytes, sizeof bytes);
    if (result == 0) /* the file stays open, so that it can be made again until the attempt ends */
        close_at(&stream->pipe);
    if (result <= 0)
        return false;
    size_t length = (size_t)result;
    size_t stored = store(stream->shared, &stream->file, bytes, length);
    stream->unstored |= stored < length;
    keep_tail(&stream->tail, bytes, length);
    if (stream->teed) {
        tee_bytes(stream, bytes, length);
        filter(stream, bytes, length);
    } else if (stored < length) {
        tee_bytes(stream, bytes + stored, length - stored);
    }
    return true;
}

double stream_release(struct stream *stream, double now)
{
    /* The rest of the line may already be waiting in the pipe. */
    if (stream->held.length && now >= stream->held_since + HOLD_SECONDS)
        stream_read(stream);
    if (stream->held.length && now >= stream->held_since + HOLD_SECONDS)
        show(stream, stream->held.length);
    return stream->held.length ? stream->held_since + HOLD_SECONDS : INFINITY;
}

void stream_end(struct stream *stream)
{
    if (!stream->raw && (stream->held.length || stream->source.mid_line))
        text_add(&stream->held, "\n", 1);
    show(stream, stream->held.length);
    filter_line(stream);
    close_at(&stream->pipe);
    if (log_file_close(&stream->file) == 0)
        return;
    if (stream->teed && !stream->shared->dropped)
        warn_of_failed_file(stream->shared, &stream->file);
    else
        output_note_loss("cannot keep '%s': %s", stream->file.path, strerror(errno));
}

void stream_free(struct stream *stream)
{
    close_at(&stream->pipe);
    log_file_free(&stream->file);
    free(stream->prefix);
    free(stream->rank_tail);
    text_free(&stream->held);
    text_free(&stream->line);
    text_free(&stream->tail);
}
