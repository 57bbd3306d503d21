#include "health/ranks/python_stack.h"

#include "base/blocking.h"
#include "base/channel.h"
#include "base/secret.h"

#define MOST_FILES 8     /* that are read for the source lines of one stack */
#define MOST_FRAMES 60   /* that are taken from py-spy */
#define TRAINER_FRAMES 2 /* that are shown */

static const json_t *innermost(const json_t *frames)
{
    return json_array_get(frames, json_array_size(frames) - 1);
}

static bool is_in(const json_t *frame, const char *files)
{
    return contains_any(field_text(frame, "file"), files);
}

/* The outermost function in that file that is one of `names`, or NULL. */
static const char *find_function(const json_t *frames, const char *file, const char *names)
{
    size_t i;
    const json_t *frame;
    json_array_foreach (frames, i, frame)
        if (is_in(frame, file) && is_one_of(field_text(frame, "function"), names))
            return field_text(frame, "function");
    return NULL;
}

static bool is_library(const json_t *frame)
{
    return is_in(frame, "/site-packages/|/dist-packages/|/lib/python3|/lib64/python3|<frozen |"
                        "/gpulaunch-hook/");
}

const char *stack_collective(const json_t *frames)
{
    const json_t *last = innermost(frames);
    bool calls_wait = strstr(field_text(last, "code"), ".wait()");
    if (is_in(last, "/torch/distributed/")) {
        /* The function that the script called says more than the helper that blocks. */
        const char *called = find_function(frames, "/torch/distributed/distributed_c10d.py", "*");
        if (called)
            return called;
        /* Not all of the package waits for peers: it also writes checkpoints. */
        if (calls_wait || is_in(last, "/rendezvous.py|collectives|/fsdp/"))
            return field_text(last, "function");
    }
    if (is_in(last, "/torch/nn/parallel/distributed.py"))
        return "DistributedDataParallel";
    if (is_in(last, "/torch/autograd/"))
        return "backward";
    /* The handle of an asynchronous collective waits in C, so the user's line is the last. */
    if (calls_wait && !is_library(last))
        return "wait()";
    return NULL;
}

bool stack_in_barrier(const json_t *frames)
{
    return strstr(or_empty(stack_collective(frames)), "barrier");
}

bool stack_in_synchronize(const json_t *frames)
{
    return find_function(frames, "/torch/", "synchronize");
}

bool stack_at_sleep(const json_t *frames)
{
    return strstr(field_text(innermost(frames), "code"), "sleep(");
}

bool stack_in_data_loader(const json_t *frames)
{
    return find_function(frames, "/torch/utils/data/dataloader.py", "_get_data");
}

bool stack_in_debugger(const json_t *frames)
{
    /* Not in the frames below the user's: a debugger that merely runs the script is there. */
    for (size_t i = json_array_size(frames); i-- > 0;) {
        const json_t *frame = json_array_get(frames, i);
        if (is_in(frame, "/bdb.py|/pdb.py|/pydevd|/debugpy/"))
            return true;
        if (!is_library(frame))
            break;
    }
    return false;
}

static void add_frame(struct text *text, const json_t *frame)
{
    const char *file = field_text(frame, "file");
    /* Secrets are hidden before the line is cut, which could leave a part of one. */
    AUTO_FREE char *code = secret_hide(field_text(frame, "code"));
    text_printf(text, "\n  %.200s:%lld in %.80s%s%.160s",
                text_or(after_prefix(strstr(file, "-packages/"), "-packages/"), file),
                field_int(frame, "line"), field_text(frame, "function"), *code ? ": " : "", code);
}

void stack_describe(struct text *text, const json_t *frames, int most)
{
    size_t count = json_array_size(frames);
    while (count && is_in(json_array_get(frames, count - 1), "/gpulaunch-hook/"))
        count--;
    /* With none of the user's frames, the whole program is an installed package. */
    bool has_own = false;
    for (size_t i = 0; i < count; i++)
        has_own |= !is_library(json_array_get(frames, i));
    json_auto_t *shown = json_array();
    int trainers = TRAINER_FRAMES;
    for (size_t i = count; i-- > 0;) {
        json_t *frame = json_array_get(frames, i);
        bool is_shown = false;
        if (!is_library(frame) ||
            (!has_own && is_in(frame, "-packages/") && !is_in(frame, "/torch/")))
            is_shown = most-- > 0;
        /* The loops of Hugging Face, Lightning and MMEngine tell training from evaluation. */
        if (is_library(frame) && is_in(frame, "trainer.py|/loops"))
            is_shown |= trainers-- > 0;
        /* The inside of a collective adds nothing to the line that has called it. */
        if (is_shown || (i + 1 == count && !(has_own && stack_collective(frames))))
            json_array_insert(shown, 0, frame);
    }
    for (size_t i = 0; i < json_array_size(shown); i++)
        add_frame(text, json_array_get(shown, i));
}

void stack_add_code(json_t *frames)
{
    for (size_t i = json_array_size(frames), files = 0; i-- > 0 && files < MOST_FILES;) {
        json_t *frame = json_array_get(frames, i);
        if (is_library(frame) || json_object_get(frame, "code"))
            continue;
        AUTO_FREE char *source = blocking_read(field_text(frame, "file"));
        if (!source && errno == ETIMEDOUT)
            return;
        const char *line = or_empty(source);
        for (json_int_t number = field_int(frame, "line"); *line && number > 1; number--)
            line = or_empty(after_prefix(strchr(line, '\n'), "\n"));
        AUTO_FREE char *code = copy_until(line + strspn(line, " \t"), "\r\n");
        json_object_set_new(frame, "code", encode_text(code));
        files++;
    }
}

static json_t *make_frame(const char *file, json_int_t line, const char *function)
{
    return json_pack("{so sI so}", "file", encode_text(file), "line", line, "function",
                     encode_text(function));
}

/* As in:  File "train.py", line 3 in main. Returns NULL for any other line. */
static json_t *parse_frame(const char *line)
{
    const char *file = or_empty(after_prefix(line, "  File \""));
    const char *number = or_empty(strstr(file, "\", line "));
    const char *function = after_prefix(strstr(number, " in "), " in ");
    if (!function)
        return NULL;
    AUTO_FREE char *path = xstrndup(file, (size_t)(number - file));
    return make_frame(path, strtol(number + strlen("\", line "), NULL, 10), function);
}

json_t *stack_parse_crash(const char *dump)
{
    static const struct {
        const char *words;
        int number;
    } signals[] = {
        {"Aborted", SIGABRT}, {"Bus error", SIGBUS}, {"Illegal", SIGILL}, {"Floating", SIGFPE}};
    AUTO_FREE char *first_line = copy_until(dump, "\n");
    int signal = SIGSEGV;
    FOR_ARRAY (known, signals, COUNT_OF(signals))
        if (strstr(first_line, known->words))
            signal = known->number;
    AUTO_STRV struct strv lines = strv_split(dump, "\n");
    json_auto_t *current = NULL;
    json_auto_t *last = NULL; /* the main thread is printed last */
    FOR_EACH (line, lines) {
        bool is_current = starts_with(*line, "Current thread 0x");
        if (is_current || starts_with(*line, "Thread 0x")) {
            json_decref(last);
            last = json_array();
        }
        if (is_current && !current)
            current = json_incref(last);
        json_array_insert_new(last, 0, parse_frame(*line));
    }
    return json_pack("{si sO? sb sb}", "signal", signal, "stack",
                     json_array_size(current) ? current : last, "in_main",
                     current && current == last, "in_python", current != NULL);
}

/* The stack of the thread that holds the GIL, or else of the main thread. */
static json_t *parse_py_spy(const char *output)
{
    json_auto_t *threads = json_loads(output, 0, NULL);
    const json_t *chosen = json_array_get(threads, 0);
    size_t i;
    const json_t *item;
    json_array_foreach (threads, i, item) {
        bool owns_gil = field_bool(item, "owns_gil");
        if (owns_gil || same_text(field_text(item, "thread_name"), "MainThread"))
            chosen = item;
        if (owns_gil)
            break;
    }
    json_t *stack = json_array();
    json_array_foreach (json_object_get(chosen, "frames"), i, item) {
        const char *name = field_text(item, "name");
        json_array_insert_new(
            stack, 0, make_frame(field_text(item, "filename"), field_int(item, "line"), name));
        /* Above a worker's loop are the frames of the rank from which it was forked. */
        if (i + 1 == MOST_FRAMES || same_text(name, "_worker_loop"))
            break;
    }
    stack_add_code(stack);
    return stack;
}

int py_spy_helper_main(void)
{
    json_auto_t *request = channel_request();
    /* --nonblocking: it does not pause the process, and so interrupts none of its calls. */
    struct label command =
        make_label("py-spy dump --nonblocking --json --pid %lld 2>&1", field_int(request, "pid"));
    FILE *pipe = popen(command.text, "r"); /* NOLINT(cert-env33-c): its one variable is a number */
    AUTO_FREE char *output = NULL;
    if (pipe && getdelim(&output, &(size_t){0}, '\0', pipe) < 0)
        free_at(&output);
    int status = pipe ? pclose(pipe) : 0;
    json_auto_t *stack = parse_py_spy(or_empty(output));
    if (json_array_size(stack))
        return channel_send(CHANNEL_FD, json_pack("{sO}", "stack", stack)) < 0;
    AUTO_FREE char *reason = copy_until(or_empty(output), "\n");
    AUTO_FREE char *problem = xformat("py-spy could not read it: %.150s", reason);
    if (WEXITSTATUS(status) == EXIT_NOT_FOUND)
        set_text(&problem, "for its Python stack, pip install py-spy");
    return channel_send(CHANNEL_FD, json_pack("{so}", "problem", encode_text(problem))) < 0;
}
