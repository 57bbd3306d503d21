#include "launcher/process/helper.h"

#include <sys/socket.h>

#define OUTPUT_KEPT ((size_t)8192)

/* The source is passed in a variable, to keep `ps` readable. The current folder is removed from
 * sys.path, because the user's own json.py or random.py would replace the standard one. */
#define BOOTSTRAP                                                                                  \
    "import os, sys; sys.path[:] = filter(None, sys.path); "                                       \
    "exec(os.environ.pop('GPULAUNCH_HELPER'))"

static bool read_channel(struct helper *helper)
{
    int length = helper->channel_watch ? channel_fill(&helper->channel) : -1;
    if (length == 0)
        loop_unwatch(&helper->channel_watch);
    for (json_t *message; (message = channel_next(&helper->channel));) {
        json_array_append_new(helper->inbox, message);
        helper->heard_at = clock_now();
    }
    return length > 0;
}

static bool read_output(struct helper *helper)
{
    char bytes[OUTPUT_KEPT];
    ssize_t length = helper->output_watch ? read(helper->output_fd, bytes, sizeof bytes) : -1;
    if (length == 0)
        loop_unwatch(&helper->output_watch);
    if (length <= 0)
        return false;
    text_add(&helper->output, bytes, (size_t)length);
    if (helper->output.length > OUTPUT_KEPT)
        text_drop_front(&helper->output, helper->output.length - OUTPUT_KEPT);
    return true;
}

static void on_channel(void *helper)
{
    read_channel(helper);
}

static void on_output(void *helper)
{
    read_output(helper);
}

static int spawn_helper(struct helper *helper, const struct helper_spec *spec, int channel,
                        int output, struct error *err)
{
    AUTO_STRV struct strv env = strv_copy(spec->env);
    AUTO_STRV struct strv argv = {0};
    env_unset(&env, "GPULAUNCH_HOOK"); /* of a job that we run inside: a helper is not its rank */
    strv_add(&argv, spec->python ? spec->python : "gpulaunch");
    if (spec->python) {
        strv_add(&argv, "-c");
        strv_add(&argv, BOOTSTRAP);
        env_set(&env, "GPULAUNCH_HELPER", "%s", spec->source);
    }
    strv_addf(&argv, "--gpulaunch-helper=%s", spec->name);
    struct spawn spawn = {
        .program = spec->python,
        .argv = argv.items,
        .env = env.items,
        .fds = {SPAWN_NULL, output, output, channel, spec->socket},
    };
    return children_spawn_helper(&spawn, spec->scope, &helper->child, err);
}

int helper_start(struct helper *helper, const struct helper_spec *spec, struct error *err)
{
    int channel[2] = {-1, -1};
    int output[2] = {-1, -1};
    bool connected = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel) == 0 &&
                     pipe2(output, O_CLOEXEC) == 0;
    AUTO_CLOSE int their_channel = channel[1];
    AUTO_CLOSE int their_output = output[1];
    *helper =
        (struct helper){.channel.fd = channel[0], .output_fd = output[0], .inbox = json_array()};
    if (!connected)
        return FAIL(err, EXIT_SETUP, "cannot start the %s helper: %s; see ulimit -n", spec->name,
                    strerror(errno));
    helper->channel_watch = loop_watch(channel[0], on_channel, helper);
    helper->output_watch = loop_watch(output[0], on_output, helper);
    return spawn_helper(helper, spec, their_channel, their_output, err);
}

json_t *helper_next(struct helper *helper)
{
    /* We may see the exit before the last output. The limit is for a child of it that writes on. */
    for (int reads = 0; !helper->child.running && reads < 64; reads++) {
        bool more = read_channel(helper);
        if (!read_output(helper) && !more)
            break;
    }
    json_t *message = json_incref(json_array_get(helper->inbox, 0));
    json_array_remove(helper->inbox, 0);
    if (message)
        read_output(helper);
    return message;
}

bool helper_was_killed(const struct helper *helper)
{
    int signal = !helper->child.running && WIFSIGNALED(helper->child.status)
                     ? WTERMSIG(helper->child.status)
                     : 0;
    return signal == SIGKILL || signal == SIGTERM || signal == SIGINT || signal == SIGHUP ||
           signal == SIGUSR1 || signal == SIGUSR2;
}

char *helper_describe_end(const struct helper *helper)
{
    if (helper->child.exec_errno)
        return xformat("could not be run: %s", strerror(helper->child.exec_errno));
    AUTO_FREE char *how = status_describe(helper->child.status);
    const char *words = last_lines(text_get(&helper->output), 1);
    return xformat("%s%s%.*s", how, *words ? ": " : "", (int)strcspn(words, "\n"), words);
}

void helper_close(struct helper *helper)
{
    if (!helper->inbox)
        return;
    children_forget(&helper->child);
    loop_unwatch(&helper->channel_watch);
    loop_unwatch(&helper->output_watch);
    channel_close(&helper->channel);
    close_at(&helper->output_fd);
    text_free(&helper->output);
    json_decref(helper->inbox);
    helper->inbox = NULL;
}
