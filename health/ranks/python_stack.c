#include "health/ranks/python_stack.h"

static const char *file_of(const json_t *frames, size_t i)
{
    return field_text(json_array_get(frames, i), "file");
}

static bool has_any(const char *text, const char *const *parts)
{
    for (; *parts; parts++)
        if (strstr(text, *parts))
            return true;
    return false;
}

static bool is_ours(const char *file)
{
    return strstr(file, "/gpulaunch-hook/") != NULL;
}

static bool is_library(const char *file)
{
    static const char *const marks[] = {"/site-packages/", "/dist-packages/", "/lib/python3",
                                        "/lib64/python3",  "<frozen ",        NULL};
    return has_any(file, marks) || is_ours(file);
}

const char *stack_collective(const json_t *frames)
{
    size_t count = json_array_size(frames);
    const json_t *last = json_array_get(frames, count - 1);
    const char *file = field_text(last, "file");
    if (strstr(file, "/torch/distributed/")) {
        /* The function that the script called says more than the helper that blocks. */
        for (size_t i = 0; i < count; i++)
            if (strstr(file_of(frames, i), "/torch/distributed/distributed_c10d.py"))
                return field_text(json_array_get(frames, i), "function");
        /* Not all of the package waits for peers: it also writes checkpoints. */
        static const char *const waiting[] = {"/rendezvous.py", "collectives", "/fsdp/", NULL};
        if (has_any(file, waiting) || strstr(field_text(last, "code"), ".wait()"))
            return field_text(last, "function");
    }
    if (strstr(file, "/torch/nn/parallel/distributed.py"))
        return "DistributedDataParallel";
    if (strstr(file, "/torch/autograd/"))
        return "backward";
    /* The handle of an asynchronous collective waits in C, so the user's line is the last. */
    return !is_library(file) && strstr(field_text(last, "code"), ".wait()") ? "wait()" : NULL;
}

bool stack_in_debugger(const json_t *frames)
{
    static const char *const debuggers[] = {"/bdb.py", "/pdb.py", "/pydevd", "/debugpy/", NULL};
    /* Not in the frames below the user's: a debugger that merely runs the script is there. */
    for (size_t i = json_array_size(frames); i-- > 0;) {
        if (has_any(file_of(frames, i), debuggers))
            return true;
        if (!is_library(file_of(frames, i)))
            break;
    }
    return false;
}

static void add_frame(struct text *text, const json_t *frame)
{
    const char *file = field_text(frame, "file");
    const char *package = strstr(file, "-packages/");
    const char *code = field_text(frame, "code");
    text_printf(text, "\n  %.200s:%lld in %.80s%s%.160s",
                package ? package + strlen("-packages/") : file, field_int(frame, "line"),
                field_text(frame, "function"), *code ? ": " : "", code);
}

void stack_describe(struct text *text, const json_t *frames, size_t most)
{
    size_t count = json_array_size(frames);
    size_t own = 0;
    for (size_t i = 0; i < count; i++)
        own += !is_library(file_of(frames, i));
    while (count && is_ours(file_of(frames, count - 1)))
        count--;
    /* With none of the user's, the whole program is an installed package. */
    for (size_t i = 0, left = own ? own : count; i < count; i++) {
        bool counted = !own || !is_library(file_of(frames, i));
        if ((counted && left-- <= most) || i + 1 == count)
            add_frame(text, json_array_get(frames, i));
    }
}
