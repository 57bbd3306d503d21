#include "launcher/job/notify_helper.h"

#include "base/channel.h"
#include "base/kill_children.h"
#include "base/spawn.h"
#include "launcher/config/config.h"

#include <sys/prctl.h>

#define INPUT_FD 4

/* Also waits for what the shell has left in the background. False at the time limit. */
static bool await_all(struct child *shell)
{
    for (double deadline = clock_now() + SECONDS_TO_NOTIFY; clock_now() < deadline;) {
        int status;
        pid_t ended = waitpid(-1, &status, WNOHANG);
        if (ended < 0)
            return true;
        if (ended == shell->pid)
            child_ended(shell, status);
        if (!ended)
            poll(NULL, 0, 10);
    }
    return false;
}

static char *run(void)
{
    const char *command = env_get(environ, NOTIFY_VARIABLE);
    AUTO_STRV struct strv argv = strv_split("sh -c", " ");
    AUTO_STRV struct strv env = strv_copy(environ);
    strv_add(&argv, command ? command : "");
    env_unset(&env, NOTIFY_VARIABLE);
    fcntl(CHANNEL_FD, F_SETFD, FD_CLOEXEC);
    fcntl(INPUT_FD, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    struct spawn spawn = {
        .program = "/bin/sh", .argv = argv.items, .env = env.items, .fds = {INPUT_FD}};
    struct child shell;
    struct error err;
    if (spawn_child(&spawn, &shell, &err) < 0)
        return xformat("could not be started: %s", err.text);
    if (await_all(&shell))
        return shell.status ? status_describe(shell.status) : NULL;
    kill_all_children(1);
    return xformat("did not finish within %d s, and was killed", SECONDS_TO_NOTIFY);
}

int notify_helper_main(void)
{
    AUTO_FREE char *failure = run();
    channel_send(CHANNEL_FD, json_pack("{so}", "failure", encode_text(failure)));
    return 0;
}
