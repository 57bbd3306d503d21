/* old_kernel ERRNO COMMAND... runs a command with the system calls that came after Linux 3.10
 * refused: with ENOSYS as an old kernel or gVisor does, or with EPERM as Docker did. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From here on, every architecture has the same numbers. */
enum { FIRST_OF_LINUX_5 = 424, CLONE3 = 435, RTO_MAX_MS = 44 };

#define REFUSE(test, number, error)                                                                \
    BPF_JUMP(BPF_JMP | (test) | BPF_K, number, 0, 1),                                              \
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    unsigned error = (unsigned)strtoul(argv[1], NULL, 10);
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        REFUSE(BPF_JEQ, CLONE3, ENOSYS), /* with EPERM, glibc starts no thread and no torch runs */
        REFUSE(BPF_JGE, FIRST_OF_LINUX_5, error),
        REFUSE(BPF_JEQ, SYS_copy_file_range, error),
        REFUSE(BPF_JEQ, SYS_execveat, error),
        REFUSE(BPF_JEQ, SYS_getrandom, ENOSYS), /* Docker has always allowed it */
        REFUSE(BPF_JEQ, SYS_membarrier, error),
        REFUSE(BPF_JEQ, SYS_memfd_create, error),
        REFUSE(BPF_JEQ, SYS_renameat2, error),
        REFUSE(BPF_JEQ, SYS_statx, error),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_setsockopt, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        REFUSE(BPF_JEQ, RTO_MAX_MS, ENOPROTOOPT),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0)
        execvp(argv[2], argv + 2);
    perror("old_kernel");
    return 126;
}
