#include "health/gpus/device_files.h"

#include "base/file.h"

#include <fnmatch.h>

/* Gives whether it is a GPU's device file. */
static bool note_file(struct gpu_files *files, const struct proc *proc, const char *path,
                      bool mapped)
{
    bool is_card = fnmatch("/dev/nvidia[0-9]*", path, 0) == 0; /* /dev/nvidiactl is not a GPU */
    bool is_wsl = starts_with(path, "/dev/dxg");
    if (!is_card && !is_wsl && !starts_with(path, "/dev/nvidia-uvm"))
        return false;
    /* WSL's driver maps a GPU's memory with no name, so use the address space's size. */
    files->holds |= mapped || (is_wsl && proc->address_space >= LEAST_CUDA_SPACE);
    long minor = is_card ? strtol(path + strlen("/dev/nvidia"), NULL, 10) : 64;
    *(mapped ? &files->mapped : &files->opened) |= minor < 64 ? 1ULL << minor : 0;
    return true;
}

struct gpu_files gpu_files_read(const struct proc *proc, bool known_user)
{
    errno = 0;
    AUTO_STRV struct strv fds = file_list("/proc/%d/fd", proc->pid);
    struct gpu_files files = {.unreadable = errno == EACCES};
    for (size_t i = 0; i < fds.count && !files.unreadable; i++) {
        AUTO_FREE char *path = file_link("/proc/%d/fd/%s", proc->pid, fds.items[i]);
        files.unreadable = !path && errno == EACCES;
        files.open |= path && note_file(&files, proc, path, false);
    }
    /* Mappings are slow to read. */
    bool may_use_cuda = files.open || known_user || proc->address_space >= LEAST_CUDA_SPACE;
    AUTO_STRV struct strv devices = may_use_cuda ? proc_mapped_devices(proc) : (struct strv){0};
    for (size_t i = 0; i < devices.count; i++)
        note_file(&files, proc, devices.items[i], true);
    files.holds |= files.open && known_user;
    files.may_hold = files.holds || (files.open && proc_is_stuck(proc));
    return files;
}
