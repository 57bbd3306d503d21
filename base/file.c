#include "base/file.h"

#include <dirent.h>
#include <glob.h>
#include <libgen.h>

#define LARGEST_FILE ((size_t)64 << 20) /* a path may name /dev/zero, or a checkpoint */

int file_read_into(struct text *content, const char *path, size_t limit)
{
    /* O_NONBLOCK: the path may be a FIFO, which would block. */
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return -1;
    char bytes[4096];
    ssize_t length = 0;
    while (content->length <= limit && (length = read(fd, bytes, sizeof bytes)) > 0)
        text_add(content, bytes, (size_t)length);
    return length < 0 ? -1 : 0;
}

char *file_read(const char *path_format, ...)
{
    FORMAT_ARGUMENTS(path, path_format);
    AUTO_TEXT struct text content = {0};
    if (file_read_into(&content, path, LARGEST_FILE) < 0)
        return NULL;
    if (content.length <= LARGEST_FILE)
        return text_take(&content);
    errno = EFBIG;
    return NULL;
}

char *file_read_start(const char *path, size_t length)
{
    AUTO_TEXT struct text content = {0};
    if (file_read_into(&content, path, length) < 0)
        return NULL;
    return xstrndup(text_get(&content), length);
}

long long file_number(const char *folder, const char *name, const char *label)
{
    AUTO_FREE char *content = file_read("%s/%s", folder, name);
    return number_after(content, label);
}

char *file_link(const char *path_format, ...)
{
    FORMAT_ARGUMENTS(path, path_format);
    char target[PATH_MAX];
    ssize_t length = readlink(path, target, sizeof target);
    return length < 0 ? NULL : xstrndup(target, (size_t)length);
}

struct strv file_list(const char *path_format, ...)
{
    FORMAT_ARGUMENTS(path, path_format);
    struct strv names = {0};
    DIR *folder = opendir(path);
    if (!folder)
        return names;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            strv_add(&names, entry->d_name);
    closedir(folder);
    return names;
}

struct strv file_glob(const char *folder, const char *pattern)
{
    AUTO_TEXT struct text whole = {0};
    for (; *folder; folder++)
        text_printf(&whole, strchr("*?[\\", *folder) ? "\\%c" : "%c", *folder);
    text_printf(&whole, "/%s", pattern);
    glob_t found = {0};
    glob(whole.data, 0, NULL, &found);
    struct strv paths = strv_copy(found.gl_pathv);
    globfree(&found);
    return paths;
}

bool file_is_open_as(const struct stat *file, int fd)
{
    struct stat opened;
    return fstat(fd, &opened) == 0 && opened.st_dev == file->st_dev &&
           opened.st_ino == file->st_ino;
}

int file_write_all(int fd, const char *bytes, size_t length)
{
    while (length) {
        ssize_t written = write(fd, bytes, length);
        if (written >= 0) {
            bytes += written;
            length -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return -1;
        }
    }
    return 0;
}

int file_write(const char *path, int flags, const char *content)
{
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY | flags, 0666);
    if (fd < 0 || file_write_all(fd, content, strlen(content)) < 0)
        return -1;
    return close(take_fd(&fd));
}

char *path_behind_links(const char *path)
{
    char *target = xstrdup(path);
    for (int depth = 0; depth < 40; depth++) {
        AUTO_FREE char *link = file_link("%s", target);
        if (!link)
            break;
        AUTO_FREE char *folder = path_folder(target);
        free(target);
        target = *link == '/' ? xstrdup(link) : xformat("%s/%s", folder, link);
    }
    return target;
}

int file_write_and_rename(const char *path, const char *content, mode_t mode, bool sync)
{
    AUTO_FREE char *temporary = xformat("%s.%d.tmp", path, getpid());
    AUTO_CLOSE int fd =
        open(temporary, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, mode);
    if (fd >= 0 && file_write_all(fd, content, strlen(content)) == 0) {
        if (sync)
            fdatasync(fd);
        if (close(take_fd(&fd)) == 0 && rename(temporary, path) == 0)
            return 0;
    }
    int cause = errno;
    unlink(temporary);
    errno = cause;
    return -1;
}

int file_replace(const char *path, const char *content)
{
    struct stat info;
    if (stat(path, &info) == 0 && !S_ISREG(info.st_mode))
        return file_write(path, O_APPEND, content);
    AUTO_FREE char *target = path_behind_links(path);
    if (file_write_and_rename(target, content, 0666, false) == 0)
        return 0;
    /* A file mounted into a container, or one in a folder that is not ours, cannot be renamed. */
    if (errno == EBUSY || errno == EACCES || errno == EROFS)
        return file_write(target, O_TRUNC, content);
    return -1;
}

int file_copy_new(int from, off_t *offset, int to)
{
    char bytes[65536];
    off_t end = lseek(from, 0, SEEK_END);
    for (ssize_t length; *offset < end && (length = pread(from, bytes, sizeof bytes, *offset)) > 0;
         *offset += length)
        if (file_write_all(to, bytes, (size_t)length) < 0)
            return -1;
    return 0;
}

int file_make_folders(const char *path)
{
    return file_make_folders_with(path, NULL);
}

int file_make_folders_with(const char *path, const char *private_folder)
{
    AUTO_FREE char *partial = xformat("%s/", path);
    for (char *slash = partial; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mode_t mode = same_text(partial, private_folder) ? 0700 : 0777;
        if (access(partial, F_OK) < 0 && mkdir(partial, mode) < 0 && errno != EEXIST)
            return -1;
        *slash = '/';
    }
    return 0;
}

int file_make_numbered_folders(const char *path, int count)
{
    if (file_make_folders(path) < 0)
        return -1;
    for (int i = 0; i < count; i++) {
        AUTO_FREE char *own = xformat("%s/%d", path, i);
        if (mkdir(own, 0777) < 0 && errno != EEXIST)
            return -1;
    }
    return 0;
}

char *path_folder(const char *path)
{
    AUTO_FREE char *copy = xstrdup(path);
    return xstrdup(dirname(copy));
}

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

int path_check_program(const char *path)
{
    struct stat info;
    if (stat(path, &info) < 0)
        return -1;
    errno = S_ISDIR(info.st_mode) ? EISDIR : EACCES;
    return S_ISREG(info.st_mode) ? access(path, X_OK) : -1;
}

char *path_find_program(const char *name, const char *search)
{
    if (strchr(name, '/'))
        return path_check_program(name) == 0 ? xstrdup(name) : NULL;
    AUTO_FREE char *folders = xstrdup(search ? search : "/usr/local/bin:/usr/bin:/bin");
    int cause = ENOENT;
    for (char *rest = folders, *folder; *name && (folder = strsep(&rest, ":"));) {
        AUTO_FREE char *path = xformat("%s/%s", text_or(folder, "."), name);
        if (path_check_program(path) == 0)
            return xstrdup(path);
        if (errno == EACCES && access(path, F_OK) == 0)
            cause = EACCES;
    }
    errno = cause;
    return NULL;
}
