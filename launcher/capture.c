#include "launcher/capture.h"

#include "base/clock.h"
#include "launcher/console.h"
#include "launcher/loop.h"
#include "launcher/stream.h"
#include "launcher/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define SECONDS_FOR_THE_DISK 30

struct capture {
    const struct plan *plan;
    struct stream_shared shared;
    struct stream *streams; /* two for each rank; one that is not captured has no `shared` */
    size_t count;
    char **tails;
    int wake;
    pthread_t thread;
    bool pumping;
    atomic_bool done;
};

static const char *const names[] = {NULL, "stdout", "stderr"};

static int open_log(struct capture *capture, char *name)
{
    AUTO_FREE char *path = xformat("%s/%s", capture->plan->attempt_dir, name);
    free(name);
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (fd < 0)
        stream_file_failed(&capture->shared);
    return fd;
}

struct capture *capture_new(const struct plan *plan)
{
    struct capture *capture = xcalloc(1, sizeof *capture);
    capture->plan = plan;
    capture->wake = -1;
    capture->count = 2 * (size_t)plan->membership.local_ranks;
    capture->streams = xcalloc(capture->count, sizeof *capture->streams);
    capture->tails = xcalloc(capture->count, sizeof *capture->tails);
    for (size_t i = 0; i < capture->count; i++)
        capture->streams[i] = (struct stream){.pipe = -1, .file = -1};
    for (int i = 0; i < 2; i++) {
        const struct strv *filters = &plan->config->output.duplicates[i];
        capture->shared.filters[i] = strv_copy(filters->items);
        capture->shared.filtered[i] =
            filters->count && plan->attempt_dir
                ? open_log(capture, xformat("filtered_%s.log", names[i + 1]))
                : -1;
    }
    return capture;
}

static int connect_stream(struct capture *capture, int rank, int console, int *fd,
                          struct error *err)
{
    const struct plan *plan = capture->plan;
    const struct output_config *output = &plan->config->output;
    bool teed = output->tee[rank] & console;
    bool filed = plan->attempt_dir && (teed || (output->redirects[rank] & console));
    *fd = output->hidden[rank] ? SPAWN_NULL : SPAWN_INHERIT;
    if (!teed && !filed)
        return 0;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return FAIL(err, EXIT_UNFIT, "cannot capture rank %d's output: %s; see ulimit -n", rank,
                    strerror(errno));
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    *fd = ends[1];
    char *prefix = plan_prefix(plan, rank);
    /* In the job's temporary folder nobody would read a copy, and it could fill /tmp. */
    bool kept = filed && !(plan->scratch && starts_with(plan->attempt_dir, plan->scratch));
    capture->streams[(2 * rank) + console - 1] = (struct stream){
        .shared = &capture->shared,
        .pipe = ends[0],
        .file = kept ? open_log(capture, xformat("%d/%s.log", rank, names[console])) : -1,
        .console = console,
        .teed = teed && !output->hidden[rank],
        .prefix = prefix,
        .source.prefix = prefix,
    };
    return 0;
}

int capture_connect(struct capture *capture, int local_rank, int *fds, struct error *err)
{
    int reader = capture->plan->config->output.stdin_rank;
    fds[0] = reader < 0 || reader == local_rank ? SPAWN_INHERIT : SPAWN_NULL;
    if (connect_stream(capture, local_rank, STREAM_OUT, &fds[1], err) < 0)
        return -1;
    return connect_stream(capture, local_rank, STREAM_ERR, &fds[2], err);
}

/* Returns false when told to finish. */
static bool pump_once(struct capture *capture, struct pollfd *sources)
{
    double next = INFINITY;
    for (size_t i = 0; i < capture->count; i++) {
        next = earlier(next, stream_release(&capture->streams[i], clock_now()));
        sources[i] = (struct pollfd){.fd = capture->streams[i].pipe, .events = POLLIN};
    }
    sources[capture->count] = (struct pollfd){.fd = capture->wake, .events = POLLIN};
    poll(sources, capture->count + 1,
         isinf(next) ? -1 : (int)(later(0, next - clock_now()) * 1000) + 1);
    for (size_t i = 0; i < capture->count; i++)
        if (sources[i].revents)
            stream_read(&capture->streams[i],
                        sources[capture->count].revents ? OUTLET_AT_ONCE : OUTLET_PATIENT);
    return !sources[capture->count].revents;
}

static void drain(struct capture *capture)
{
    for (struct stream *stream = capture->streams; stream < capture->streams + capture->count;
         stream++) {
        /* Bounded, since a writer that could not be killed may go on. */
        for (int reads = 0; reads < 64 && stream_read(stream, OUTLET_AT_ONCE); reads++)
            ;
        if (stream->shared)
            stream_end(stream);
    }
    atomic_store(&capture->done, true);
}

static void *pump(void *context)
{
    struct capture *capture = context;
    AUTO_FREE struct pollfd *sources = xcalloc(capture->count + 1, sizeof *sources);
    while (pump_once(capture, sources))
        ;
    drain(capture);
    return NULL;
}

int capture_start(struct capture *capture, struct error *err)
{
    bool any = false;
    for (size_t i = 0; i < capture->count; i++)
        any |= capture->streams[i].shared != NULL;
    if (!any)
        return 0;
    if ((capture->wake = eventfd(0, EFD_CLOEXEC)) < 0 ||
        (errno = pthread_create(&capture->thread, NULL, pump, capture)) != 0)
        return FAIL(err, EXIT_UNFIT,
                    "cannot start a thread for the ranks' output: %s; see ulimit -u",
                    strerror(errno));
    capture->pumping = true;
    return 0;
}

void capture_finish(struct capture *capture)
{
    atomic_store(&capture->shared.finishing, true);
    if (!capture->pumping) {
        drain(capture);
        return;
    }
    eventfd_write(capture->wake, 1);
    for (double deadline = loop_now() + SECONDS_FOR_THE_DISK;
         !atomic_load(&capture->done) && loop_now() < deadline;)
        supervisor_wait(loop_now() + 0.001);
    if (!atomic_load(&capture->done)) {
        say_warning(
            "the log files' disk has not answered for %d s; the ranks' last output may be missing",
            SECONDS_FOR_THE_DISK);
        return;
    }
    pthread_join(capture->thread, NULL);
    capture->pumping = false;
    if (capture->shared.dropped)
        say_warning("%s of teed output was left out of the console",
                    show_size(capture->shared.dropped).text);
}

const char *capture_tail(struct capture *capture, int local_rank)
{
    const struct stream *out = &capture->streams[2 * (size_t)local_rank];
    const struct stream *err = out + 1;
    if (capture->pumping || !err->shared)
        return NULL;
    struct text tail = {0};
    /* NCCL logs to standard output, but the last words are usually on standard error. */
    for (const struct stream *stream = out; stream <= err; stream++) {
        for (size_t i = 0; i < stream->tail.length; i++)
            text_add(&tail,
                     stream->tail.data[i] && stream->tail.data[i] != '\r' ? &stream->tail.data[i]
                                                                          : "\n",
                     1);
        if (tail.length && tail.data[tail.length - 1] != '\n')
            text_add(&tail, "\n", 1);
    }
    free(capture->tails[local_rank]);
    return capture->tails[local_rank] = text_take(&tail);
}

void capture_free(struct capture *capture)
{
    if (!capture || capture->pumping)
        return; /* a thread that is stuck on the disk still uses it */
    for (size_t i = 0; i < capture->count; i++) {
        stream_free(&capture->streams[i]);
        free(capture->tails[i]);
    }
    for (int i = 0; i < 2; i++) {
        close_at(&capture->shared.filtered[i]);
        strv_free(&capture->shared.filters[i]);
    }
    close_at(&capture->wake);
    free(capture->streams);
    free(capture->tails);
    free(capture);
}
