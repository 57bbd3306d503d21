#include "launcher/records/writer.h"

#include "base/clock.h"
#include "base/file.h"
#include "launcher/console/messages.h"
#include "launcher/process/loop.h"
#include "launcher/process/supervisor.h"
#include "launcher/records/record.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SECONDS_FOR_THE_DISK 3
#define WORTH_A_SYNC 10 /* seconds; for a shorter job it would be most of the launcher's time */

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    char *const *env;
    char *id;
    char *text;
    unsigned handed;
    unsigned written;
} writer = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static int replace(const char *folder, const char *text, bool sync)
{
    AUTO_FREE char *path = xformat("%s/%s.json", folder, writer.id);
    AUTO_FREE char *draft = xformat("%s.tmp", path);
    AUTO_CLOSE int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd >= 0 && file_write_all(fd, text, strlen(text)) == 0) {
        if (sync)
            fdatasync(fd);
        if (close(take_fd(&fd)) == 0 && rename(draft, path) == 0)
            return 0;
    }
    int cause = errno;
    unlink(draft);
    /* On a full disk the record's own block is the only room. */
    struct stat old;
    if ((cause == ENOSPC || cause == EDQUOT) && stat(path, &old) == 0) {
        AUTO_FREE char *padded = xformat("%-*s", (int)old.st_size, text);
        if (strlen(padded) <= (size_t)old.st_blocks * 512 &&
            file_write(path, O_NOFOLLOW, padded) == 0)
            return 0;
    }
    errno = cause;
    return -1;
}

/* Gives whether it did. */
static bool save(const char *text, bool sync)
{
    static bool warned;
    AUTO_FREE char *folder = record_folder(writer.env, true);
    if (folder && replace(folder, text, sync) == 0) {
        records_prune(folder);
        return true;
    }
    int cause = errno;
    AUTO_FREE char *state = record_state_folder(writer.env);
    /* With no HOME, as in many a container, nobody expects a record. */
    if (!warned && state)
        say_warning("cannot keep a record of job %s in '%s': %s; it runs, but ps will not list it; "
                    "GPULAUNCH_STATE_DIR names another folder",
                    writer.id, state, strerror(cause));
    warned = true;
    return false;
}

static bool is_missing(void)
{
    AUTO_FREE char *state = record_state_folder(writer.env);
    AUTO_FREE char *path = xformat("%s/jobs-%u/%s.json", state ? state : "", geteuid(), writer.id);
    return access(path, F_OK) < 0;
}

static void await_change(double seconds)
{
    struct timespec deadline = clock_timespec(clock_read(CLOCK_REALTIME) + seconds);
    pthread_cond_timedwait(&writer.changed, &writer.lock, &deadline);
}

static void *keep_writing(void *unused)
{
    double began = clock_now();
    double next_rewrite = 0;
    bool saved = false;
    pthread_mutex_lock(&writer.lock);
    for (;;) {
        if (writer.written == writer.handed)
            await_change(1);
        unsigned version = writer.handed;
        bool due = version != writer.written || clock_now() >= next_rewrite;
        pthread_mutex_unlock(&writer.lock);
        if (due || (saved && is_missing())) {
            pthread_mutex_lock(&writer.lock);
            AUTO_FREE char *text = xstrdup(writer.text);
            pthread_mutex_unlock(&writer.lock);
            saved = save(text, clock_now() - began > WORTH_A_SYNC);
            next_rewrite = clock_now() + (saved ? RECORD_REWRITE_SECONDS : SECONDS_FOR_THE_DISK);
        }
        pthread_mutex_lock(&writer.lock);
        writer.written = version;
        pthread_cond_broadcast(&writer.changed);
    }
    return unused;
}

void record_write(const json_t *record, char *const *env)
{
    pthread_mutex_lock(&writer.lock);
    free(writer.text);
    writer.text = encode_line(record);
    writer.handed++;
    pthread_t thread;
    if (!writer.id) {
        writer.env = env;
        writer.id = xstrdup(field_text(record, "id"));
        if (pthread_create(&thread, NULL, keep_writing, NULL) == 0)
            pthread_detach(thread);
    }
    pthread_cond_broadcast(&writer.changed);
    pthread_mutex_unlock(&writer.lock);
}

static bool is_written(void)
{
    pthread_mutex_lock(&writer.lock);
    if (writer.written != writer.handed)
        await_change(0.02);
    bool written = writer.written == writer.handed;
    pthread_mutex_unlock(&writer.lock);
    return written;
}

void record_flush(void)
{
    for (double deadline = clock_now() + SECONDS_FOR_THE_DISK; !is_written();
         supervisor_wait(loop_now())) {
        if (clock_now() >= deadline) {
            say_warning("the job's record is not written after %d s; its file system may be stuck",
                        SECONDS_FOR_THE_DISK);
            return;
        }
    }
}
