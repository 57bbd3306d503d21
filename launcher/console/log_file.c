#include "launcher/console/log_file.h"

#include "base/file.h"
#include "base/text.h"

int log_make_folder(const char *folder, const char *private_folder)
{
    AUTO_FREE char *above = private_folder ? path_folder(private_folder) : NULL;
    if (above &&
        (file_make_folders(above) < 0 || (mkdir(private_folder, 0700) < 0 && errno != EEXIST)))
        return -1;
    return file_make_folders(folder);
}

static bool is_in_place(const struct log_file *file)
{
    struct stat open;
    struct stat named;
    return fstat(file->fd, &open) == 0 && stat(file->path, &named) == 0 &&
           open.st_dev == named.st_dev && open.st_ino == named.st_ino;
}

/* NFS renames a file that is removed while it is open. */
static bool is_removed(int fd)
{
    struct stat info;
    AUTO_FREE char *path = file_link("/proc/self/fd/%d", fd);
    return fstat(fd, &info) < 0 || !info.st_nlink || (path && starts_with(path_name(path), ".nfs"));
}

static bool have_one_owner(int fd, int other)
{
    struct stat first;
    struct stat second;
    errno = EACCES;
    return fstat(fd, &first) == 0 && fstat(other, &second) == 0 && first.st_uid == second.st_uid;
}

int log_file_open(struct log_file *file)
{
    file->checked_at = clock_now();
    if (file->fd >= 0 && is_in_place(file))
        return 0;
    AUTO_FREE char *folder = path_folder(file->path);
    if (log_make_folder(folder, file->private_folder) < 0)
        return -1;
    /* Another user could have put a file or a link at this path in /tmp. */
    int guard = file->fd < 0 ? O_EXCL : O_NOFOLLOW | O_NONBLOCK;
    AUTO_CLOSE int fd =
        open(file->path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | (file->private ? guard : 0),
             file->private ? 0600 : 0666);
    if (fd < 0 || (file->private && file->fd >= 0 && !have_one_owner(fd, file->fd)))
        return -1;
    bool is_new = lseek(fd, 0, SEEK_END) == 0;
    /* Copy the removed file's content. If another NFS client removed it, that is lost. */
    if (file->fd >= 0 && is_removed(file->fd) && file_copy_new(file->fd, &(off_t){0}, fd) < 0) {
        int cause = errno;
        if (is_new)
            unlink(file->path);
        errno = cause;
        return -1;
    }
    close_at(&file->fd);
    file->fd = take_fd(&fd);
    return 0;
}

void log_file_check(struct log_file *file)
{
    if (file->path && clock_now() >= file->checked_at + LOG_FILE_CHECK_EVERY)
        log_file_open(file);
}

size_t log_file_write(struct log_file *file, const char *bytes, size_t length)
{
    size_t written = 0;
    if (file->fd < 0 && log_file_open(file) < 0)
        return 0;
    for (ssize_t more;
         written < length && (more = write(file->fd, bytes + written, length - written)) > 0;)
        written += (size_t)more;
    return written;
}

bool log_file_try(struct log_file *file)
{
    static const char block[4096];
    if (log_file_write(file, block, sizeof block) == sizeof block && ftruncate(file->fd, 0) == 0)
        return true;
    int cause = errno;
    if (file->fd >= 0)
        unlink(file->path);
    errno = cause;
    return false;
}

int log_file_move(struct log_file *file, const struct strv *paths)
{
    for (size_t i = 0; i < paths->count; i++) {
        struct log_file next = {.path = xstrdup(paths->items[i]), .private = true, .fd = -1};
        if (log_file_try(&next)) {
            log_file_free(file);
            *file = next;
            return 0;
        }
        log_file_free(&next);
    }
    return -1;
}

int log_file_close(struct log_file *file)
{
    if (file->fd < 0)
        return 0;
    bool lost = log_file_open(file) < 0 && is_removed(file->fd);
    /* NFS may report a full disk only now. */
    return close(take_fd(&file->fd)) < 0 || lost ? -1 : 0;
}

void log_file_free(struct log_file *file)
{
    close_at(&file->fd);
    free_at(&file->path);
    free_at(&file->private_folder);
}
