#include "health/ranks/py_spy.h"

#include "base/channel.h"
#include "base/file.h"
#include "health/ranks/python_stack.h"

#define MOST_FRAMES 60

static char *read_source(const char *path)
{
    return file_read("%s", path);
}

/* The thread that holds the GIL, or else the main thread. */
static const json_t *choose_thread(const json_t *threads)
{
    const json_t *chosen = json_array_get(threads, 0);
    for (size_t i = 0; i < json_array_size(threads); i++) {
        const json_t *thread = json_array_get(threads, i);
        if (field_bool(thread, "owns_gil"))
            return thread;
        if (strcmp(field_text(thread, "thread_name"), "MainThread") == 0)
            chosen = thread;
    }
    return chosen;
}

static json_t *convert(const json_t *frames)
{
    json_t *stack = json_array();
    for (size_t i = 0; i < json_array_size(frames) && i < MOST_FRAMES; i++) {
        const json_t *frame = json_array_get(frames, i);
        json_array_insert_new(stack, 0,
                              json_pack("{ss sI ss}", "file", field_text(frame, "filename"), "line",
                                        field_int(frame, "line"), "function",
                                        field_text(frame, "name")));
        if (strcmp(field_text(frame, "name"), "_worker_loop") == 0)
            break; /* above it are the frames of the rank from which it was forked */
    }
    stack_add_code(stack, read_source);
    return stack;
}

int py_spy_helper_main(void)
{
    struct channel channel = {.fd = CHANNEL_FD};
    json_auto_t *request = channel_receive(&channel);
    text_free(&channel.unread);
    /* --nonblocking: it does not pause the process, and so interrupts none of its calls. */
    AUTO_FREE char *command =
        xformat("py-spy dump --nonblocking --json --pid %lld 2>&1", field_int(request, "pid"));
    FILE *pipe = popen(command, "r"); /* NOLINT(cert-env33-c): its only variable is a number */
    AUTO_TEXT struct text output = {0};
    char bytes[4096];
    for (size_t length; pipe && (length = fread(bytes, 1, sizeof bytes, pipe));)
        text_add(&output, bytes, length);
    int status = pipe ? pclose(pipe) : 0;
    json_auto_t *threads = json_loads(text_get(&output), 0, NULL);
    const json_t *frames = json_object_get(choose_thread(threads), "frames");
    if (json_array_size(frames))
        return channel_send(CHANNEL_FD, json_pack("{so}", "stack", convert(frames))) < 0;
    AUTO_FREE char *problem =
        WEXITSTATUS(status) == EXIT_NOT_FOUND
            ? xstrdup("for its Python stack, pip install py-spy")
            : xformat("py-spy could not read it: %.*s",
                      (int)fmin(150, (double)strcspn(text_get(&output), "\n")), text_get(&output));
    return channel_send(CHANNEL_FD, json_pack("{so}", "problem", encode_text(problem))) < 0;
}
