/* The pruning of launcher/records/record.h. It goes by the files' dates, so damaged records go too.
 */
#include "base/abstract_socket.h"
#include "base/file.h"
#include "launcher/records/record.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define PRUNE_EVERY 3600

/* 0 if it is not there. */
static time_t written_at(int folder, const char *id, const char *suffix)
{
    AUTO_FREE char *name = xformat("%s%s", id, suffix);
    struct stat info;
    return fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) == 0 ? info.st_mtime : 0;
}

static bool has_output(int folder, const char *id)
{
    AUTO_FREE char *name = xformat("%s.log", id);
    struct stat info;
    return fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) == 0 ? info.st_size > 0
                                                                  : errno != ENOENT;
}

static bool is_due(int folder)
{
    if (labs(time(NULL) - written_at(folder, ".pruned", "")) < PRUNE_EVERY)
        return false;
    AUTO_CLOSE int stamp = openat(folder, ".pruned", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    futimens(stamp, NULL);
    return true;
}

void records_prune(const char *folder)
{
    AUTO_CLOSE int at = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (at < 0 || !is_due(at))
        return;
    AUTO_STRV struct strv names = file_list("%s", folder);
    AUTO_STRV struct strv alive = {0};
    abstract_list(&alive, JOB_LOCK_PREFIX, 0);
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        AUTO_FREE char *id = xstrndup(name, strcspn(name, "."));
        const char *suffix = name + strlen(id);
        if (!record_is_id(id) || strv_has(&alive, id) ||
            !(starts_with(suffix, ".json") || strcmp(suffix, ".log") == 0))
            continue;
        time_t oldest = time(NULL) - (RECORD_DAYS * 86400L);
        if (!has_output(at, id) && written_at(at, id, ".json") < oldest &&
            written_at(at, name, "") < oldest)
            unlinkat(at, name, 0);
    }
    AUTO_STRV struct strv ids = record_ids(folder);
    for (size_t i = RECORDS_KEPT; i < ids.count; i++) {
        AUTO_FREE char *name = xformat("%s.json", ids.items[i]);
        if (!strv_has(&alive, ids.items[i]) && !has_output(at, ids.items[i]))
            unlinkat(at, name, 0);
    }
}
