#include "launcher/scratch.h"

#include "base/file.h"
#include "base/host.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static struct {
    char *path;
    int lock;
} scratch = {.lock = -1};

/* With the host's name, because a folder's lock does not reach across NFS. */
static struct strv homes(char *const *env)
{
    const char *const roots[] = {env_get(env, "TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"};
    struct strv paths = {0};
    for (size_t i = 0; i < COUNT_OF(roots); i++)
        if (roots[i] && roots[i][0] == '/')
            strv_addf(&paths, "%s/gpulaunch-%u-%s", roots[i], geteuid(), host_name());
    return paths;
}

/* Anyone can plant a folder or a link in /tmp. */
static bool is_private(const char *home)
{
    struct stat info;
    return lstat(home, &info) == 0 && S_ISDIR(info.st_mode) && info.st_uid == geteuid() &&
           !(info.st_mode & (S_IWGRP | S_IWOTH));
}

static int lock_folder(const char *path)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    return fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0 ? take_fd(&fd) : -1;
}

static bool make_in(const char *home, const char *job_id)
{
    /* Another launcher's pruning can remove either folder before we hold the lock. */
    for (int tries = 0; tries < 20; tries++) {
        AUTO_FREE char *path = xformat("%s/%s.%d", home, job_id, tries);
        if (mkdir(home, 0700) < 0 && errno != EEXIST)
            return false;
        if (!is_private(home) || mkdir(path, 0700) < 0)
            continue;
        AUTO_CLOSE int lock = lock_folder(path);
        if (lock >= 0 && access(path, F_OK) == 0) {
            scratch.path = xstrdup(path);
            scratch.lock = take_fd(&lock);
            return true;
        }
        rmdir(path);
    }
    rmdir(home);
    return false;
}

const char *scratch_make(const char *job_id, char *const *env)
{
    AUTO_STRV struct strv paths = homes(env);
    for (size_t i = 0; i < paths.count && !make_in(paths.items[i], job_id); i++)
        ;
    return scratch.path;
}

void scratch_remove(void)
{
    if (!scratch.path)
        return;
    AUTO_FREE char *home = path_folder(scratch.path);
    file_remove_tree(scratch.path);
    close_at(&scratch.lock);
    file_remove_tree(scratch.path); /* in case the lock had the last descriptor */
    rmdir(home);
    free_at(&scratch.path);
}

void scratch_prune(char *const *env)
{
    AUTO_STRV struct strv paths = homes(env);
    for (size_t i = 0; i < paths.count; i++) {
        if (!is_private(paths.items[i]))
            continue;
        AUTO_STRV struct strv jobs = file_list("%s", paths.items[i]);
        for (size_t j = 0; j < jobs.count; j++) {
            AUTO_FREE char *path = xformat("%s/%s", paths.items[i], jobs.items[j]);
            AUTO_CLOSE int lock = lock_folder(path);
            if (lock >= 0)
                file_remove_tree(path);
        }
        rmdir(paths.items[i]);
    }
}
