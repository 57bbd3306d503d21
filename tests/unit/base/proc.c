#include "base/proc.h"
#include "tests/unit/unit.h"

TEST(a_pid_with_another_start_time_is_not_signalled)
{
    pid_t child = fork();
    if (child == 0)
        for (;;)
            pause();
    struct proc proc;
    ck_assert(proc_read(child, &proc));
    struct proc earlier_owner = proc;
    earlier_owner.started--;
    int refused = proc_signal(&earlier_owner, SIGUSR1);
    bool confused = proc_is_alive(&earlier_owner);
    int status;
    ck_assert_int_eq(proc_signal(&proc, SIGKILL), 0);
    waitpid(child, &status, 0);
    ck_assert(refused < 0 && !confused && WTERMSIG(status) == SIGKILL);
}
