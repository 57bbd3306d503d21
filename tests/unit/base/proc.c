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

/* Without a limit, the search for secrets in it would outlast the test. */
TEST(only_the_start_of_a_long_command_is_searched)
{
    AUTO_STRV struct strv words = strv_split("sh|-c|kill -STOP $$|--token=abc", "|");
    AUTO_TEXT struct text slow = {0};
    while (slow.length < 100000)
        text_printf(&slow, "a://");
    for (int i = 0; i < 10; i++)
        strv_add(&words, slow.data);
    pid_t child = fork();
    if (child == 0)
        _exit(execv("/bin/sh", words.items));
    struct proc proc;
    ck_assert(waitpid(child, NULL, WUNTRACED) == child && proc_read(child, &proc));
    AUTO_FREE char *command = proc_command(&proc);
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    ck_assert(starts_with(command, "sh -c kill -STOP $$ --token=(secret) a://"));
}
