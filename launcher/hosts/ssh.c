#include "launcher/hosts/ssh.h"

#include "base/channel.h"
#include "base/file.h"
#include "base/host.h"
#include "base/spawn.h"
#include "launcher/cluster/frame.h"
#include "rendezvous/net.h"

#include <sys/prctl.h>

#define SECONDS_FOR_A_NAME 3
#define SECONDS_TO_SEND_THE_KILL 10
#define SSH_FAILED 255
#define AGENT "--gpulaunch-helper=agent"

/* Every login shell, csh and fish too, passes this to sh as it is. */
#define REMOTE_COMMAND                                                                             \
    "exec /bin/sh -c 'IFS= read -r g; IFS= read -r PATH; export PATH; "                            \
    "test -x \"$g\" || g=gpulaunch; exec \"$g\" " AGENT "'"

/* Returns what `ssh -G` prints, with a newline before each setting. */
static char *read_settings(const char *program, const struct strv *command, const char *host)
{
    AUTO_STRV struct strv argv = strv_copy(command->items);
    strv_add(&argv, "-G");
    strv_add(&argv, host);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return NULL;
    struct child child;
    int started = spawn_child(
        &(struct spawn){program, argv.items, environ, .fds = {SPAWN_NULL, ends[1], SPAWN_NULL}},
        &child, &(struct error){0});
    close(ends[1]);
    struct channel printed = {.fd = ends[0]};
    text_printf(&printed.unread, "\n");
    while (channel_fill(&printed))
        ;
    close(ends[0]);
    if (started == 0)
        waitpid(child.pid, NULL, 0);
    child_release(&child);
    return printed.unread.data;
}

static char *setting(const char *settings, const char *name)
{
    struct label key = make_label("\n%s ", name);
    return copy_until(or_empty(after_prefix(strstr(settings, key.text), key.text)), "\n");
}

/* Another port of this machine may lead to a container or, through a tunnel, to another machine. */
static bool is_this_machine(const char *settings, const char *host)
{
    AUTO_FREE char *name = setting(settings, "hostname");
    AUTO_FREE char *user = setting(settings, "user");
    if (!*name)
        return interface_is_local(host);
    user_name_may_block = true;
    bool is_usual_port = strstr(settings, "\nport 22\n") || same_text(host, host_name());
    if (!is_usual_port || contains_any(settings, "\nproxyjump |\nproxycommand ") ||
        !same_text(user, user_name(geteuid()).text))
        return false;
    if (interface_is_local(name))
        return true;
    struct resolver *resolver = resolver_start(name);
    blocking_wait(&resolver->call, SECONDS_FOR_A_NAME);
    const struct resolved *found = resolver_result(resolver);
    bool is_local = found && found->count && address_is_local(found->addresses);
    resolver_drop(&resolver);
    return is_local;
}

/* `words` has the command and then the host. Returns the descriptor for the agent's input, or -1.
 */
static int start(struct child *child, const struct strv *words, const char *shell_input)
{
    const char *host = words->items[words->count - 1];
    AUTO_STRV struct strv argv = {0};
    FOR_ARRAY (word, words->items, words->count - 1)
        strv_add(&argv, *word);
    AUTO_FREE char *program = path_find_program(*words->items, getenv("PATH"));
    bool is_ssh = program && same_text(path_name(program), "ssh");
    AUTO_FREE char *settings = is_ssh ? read_settings(program, &argv, host) : NULL;
    bool is_here = is_this_machine(or_empty(settings), host);
    if (is_here) {
        AUTO_TEXT struct text frame = {0};
        frame_add(&frame, FRAME_HERE, NULL, 0);
        file_write_all(CHANNEL_FD, frame.data, frame.length);
        free_at(&program);
        strv_free(&argv);
        argv = strv_split("gpulaunch " AGENT, " ");
    } else if (!program) {
        fprintf(stderr, "there is no program '%s' on this machine\n", *words->items);
        return -1;
    } else {
        AUTO_STRV struct strv options = strv_split("-T -oBatchMode=yes", " ");
        if (number_after(settings, "\nconnecttimeout ") <= 0)
            strv_add(&options, "-oConnectTimeout=10");
        strv_add_all(&argv, is_ssh ? options.items : NULL);
        strv_add(&argv, host);
        strv_add(&argv, REMOTE_COMMAND);
    }
    /* BatchMode does not reach a jump host's ssh, which could open a window for a password. */
    AUTO_STRV struct strv env = strv_copy(environ);
    if (!is_here)
        env_set(&env, "SSH_ASKPASS_REQUIRE", "never");
    int ends[2];
    struct error err;
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    AUTO_CLOSE int input = ends[0];
    if (spawn_child(&(struct spawn){program, argv.items, env.items, .fds = {input, CHANNEL_FD}},
                    child, &err) < 0) {
        fprintf(stderr, "%s\n", err.text);
        return -1;
    }
    if (!is_here)
        file_write_all(ends[1], shell_input, strlen(shell_input));
    return ends[1];
}

static int relay(struct channel *channel, const struct child *child, int to_agent)
{
    sigset_t ended;
    sigemptyset(&ended);
    sigaddset(&ended, SIGCHLD);
    struct pollfd sources[] = {{channel->fd, POLLIN, 0}, {signals_open(&ended), POLLIN, 0}};
    int status;
    for (int patience = -1; waitpid(child->pid, &status, WNOHANG) == 0;) {
        if (poll(sources, COUNT_OF(sources), patience) == 0)
            return SSH_FAILED;
        signals_read(sources[1].fd, NULL);
        if (sources[0].revents && channel_fill(channel) == 0) {
            frame_add(&channel->unread, FRAME_SIGNAL, (char[]){SIGKILL}, 1);
            sources[0].fd = -1;
            patience = SECONDS_TO_SEND_THE_KILL * 1000;
        }
        file_write_all(to_agent, channel->unread.data, channel->unread.length);
        text_free(&channel->unread);
    }
    return status_exit_code(status);
}

int ssh_helper_main(void)
{
    prctl(PR_SET_NAME, "gl-ssh"); /* base/containment.h spares it by this name */
    prctl(PR_SET_PDEATHSIG, 0);
    signals_take_over();
    fcntl(CHANNEL_FD, F_SETFD, FD_CLOEXEC);
    static struct channel channel = {.fd = CHANNEL_FD};
    static struct frame frame;
    static struct strv words;
    while (frame.kind != FRAME_START) {
        if (!frame_take(&channel.unread, &frame) && channel_fill(&channel) == 0)
            return SSH_FAILED;
        if (frame.kind == FRAME_WORD && frame.body.data)
            strv_add(&words, frame.body.data);
    }
    struct child child;
    AUTO_CLOSE int to_agent = start(&child, &words, frame.body.data);
    if (to_agent < 0)
        return SSH_FAILED;
    int exit_code = relay(&channel, &child, to_agent);
    child_release(&child); /* the proxy of a connection master stays in ssh's process group */
    return exit_code;
}

/* Parts of ssh's errors, the cause and the fix. The first row that matches wins. */
#define CHECK_THE_HOST "check that the host is up, and its HostName and Port in ~/.ssh/config"
static const char *const known_failures[][3] = {
    {"IDENTIFICATION HAS CHANGED", "its host key has changed",
     "if that is expected, run ssh-keygen -R HOST, and then ssh HOST"},
    {"Host key verification failed", "its host key is unknown",
     "run ssh HOST once, and confirm the key"},
    {"Permission denied (|Too many authentication failures", "it accepts none of your keys",
     "run ssh-copy-id HOST, or ssh-add for a key with a passphrase; check the user's name too"},
    {"Could not resolve hostname|Name or service not known|failure in name resolution",
     "it is unreachable: the name does not resolve",
     "check the spelling, or give it a HostName in ~/.ssh/config"},
    {"Connection refused", "it is unreachable: the connection was refused", CHECK_THE_HOST},
    {"timed out|No route to host|Network is unreachable|open failed",
     "it is unreachable: there is no answer", CHECK_THE_HOST},
    {"there is no program", "it cannot be reached without the program of --ssh",
     "install ssh on this machine, or correct --ssh"},
    {AGENT, "it has an older release of gpulaunch",
     "install gpulaunch " GPULAUNCH_VERSION " there"},
};

static const char *const *find_failure(const char *output)
{
    FOR_ARRAY (row, known_failures, COUNT_OF(known_failures))
        if (contains_any(output, **row))
            return *row;
    return NULL;
}

char *ssh_explain(const char *output, int exit_code)
{
    if (exit_code == EXIT_NOT_FOUND && strstr(last_lines(output, 1), "not found"))
        return xstrdup("it has no gpulaunch\ninstall it there, at the same path as here or in a "
                       "folder of this PATH");
    const char *const *row = find_failure(exit_code == SSH_FAILED ? output : last_lines(output, 1));
    if (row)
        return xformat("%s\n%s", row[1], row[2]);
    AUTO_FREE char *last = copy_until(last_lines(output, 1), "\r\n");
    return xformat("the connection ended with exit code %d%s%.300s\nmake ssh HOST gpulaunch "
                   "--version work without a question",
                   exit_code, *last ? ": " : "", last);
}

bool ssh_was_turned_away(const char *output)
{
    return !find_failure(output) &&
           contains_any(output, "_exchange_identification|Connection closed by|Connection reset");
}
