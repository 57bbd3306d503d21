#include "launcher/hosts/ssh.h"

#include "base/channel.h"
#include "base/file.h"
#include "base/host.h"
#include "base/spawn.h"
#include "launcher/cluster/frame.h"
#include "launcher/config/config.h"
#include "rendezvous/net.h"

#include <sys/prctl.h>

#define SECONDS_FOR_A_NAME 3
#define SSH_FAILED 255
#define AGENT "--gpulaunch-helper=agent"
#define NO_PROGRAM "there is no program"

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
    struct child child;
    if (pipe2(ends, O_CLOEXEC) < 0 ||
        spawn_child(
            &(struct spawn){program, argv.items, environ, .fds = {SPAWN_NULL, ends[1], SPAWN_NULL}},
            &child, &(struct error){0}) < 0)
        return xstrdup("");
    close(ends[1]);
    struct channel printed = {.fd = ends[0]};
    text_printf(&printed.unread, "\n");
    while (channel_fill(&printed))
        ;
    waitpid(child.pid, NULL, 0);
    child_release(&child);
    return printed.unread.data;
}

/* Another port of this machine may lead to a container or, through a tunnel, to another machine. */
static bool is_this_machine(const char *settings, const char *host)
{
    const char *rest = after_prefix(strstr(settings, "\nhostname "), "\nhostname ");
    if (!rest)
        return interface_is_local(host);
    AUTO_FREE char *name = copy_until(rest, "\n");
    user_name_may_block = true;
    bool is_usual_port = strstr(settings, "\nport 22\n") || same_text(host, host_name());
    if (!is_usual_port || contains_any(settings, "\nproxyjump |\nproxycommand ") ||
        !strstr(settings, make_label("\nuser %s\n", user_name(geteuid()).text).text))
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

/* This ssh uses a connection master, but never becomes one: the user's other sessions would end
 * with it. Settings for a login are turned off, as scp does, unless a job may need the tunnel. */
static void add_options(struct strv *argv, const char *settings)
{
    strv_add(argv, "-Tx");
    strv_add(argv, "-oBatchMode=yes");
    strv_add(argv, "-oControlMaster=no");
    if (number_after(settings, "\nconnecttimeout ") <= 0)
        strv_add(argv, "-oConnectTimeout=10");
    if (strstr(settings, "\nremotecommand ")) /* an older ssh refuses this option */
        strv_add(argv, "-oRemoteCommand=none");
    if (!strstr(settings, "\nremoteforward "))
        strv_add(argv, "-oClearAllForwardings=yes");
}

/* Returns the descriptor for the agent's input, or -1. */
static int start(struct child *child, const json_t *order, struct error *err)
{
    const char *host = field_text(order, "host");
    AUTO_STRV struct strv argv = decode_texts(json_object_get(order, "command"));
    AUTO_STRV struct strv env = strv_copy(environ);
    AUTO_FREE char *program = path_find_program(*argv.items, getenv("PATH"));
    bool is_ssh = program && same_text(path_name(program), "ssh");
    AUTO_FREE char *settings = is_ssh ? read_settings(program, &argv, host) : NULL;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return FAIL(err, EXIT_SETUP, "cannot start; " SEE_LIMITS);
    AUTO_CLOSE int input = ends[0];
    if (is_this_machine(or_empty(settings), host)) {
        env_set(&env, HOST_NODE_VARIABLE, "here");
        free_at(&program);
        strv_free(&argv);
        argv = strv_split("gpulaunch " AGENT, " ");
    } else if (!program) {
        return FAIL(err, EXIT_SETUP,
                    NO_PROGRAM " '%s' on this machine\ninstall ssh, or correct --ssh", *argv.items);
    } else {
        if (is_ssh)
            add_options(&argv, settings);
        strv_add(&argv, host);
        strv_add(&argv, REMOTE_COMMAND);
        /* BatchMode does not reach a jump host's ssh, which could open a window for a password. */
        env_set(&env, "SSH_ASKPASS_REQUIRE", "never");
    }
    struct spawn spawn = {program, argv.items, env.items, .fds = {input, CHANNEL_FD}};
    if (spawn_child(&spawn, child, err) < 0)
        return -1;
    AUTO_FREE char *own_path = file_link("/proc/self/exe");
    AUTO_FREE char *path = copy_until(field_text(order, "path"), "\n");
    if (program)
        dprintf(ends[1], "%s\n%s\n", or_empty(own_path), path);
    return ends[1];
}

int ssh_helper_main(void)
{
    prctl(PR_SET_NAME, "gl-ssh"); /* base/containment.h spares it by this name */
    prctl(PR_SET_PDEATHSIG, 0);
    signals_take_over();
    fcntl(CHANNEL_FD, F_SETFD, FD_CLOEXEC);
    json_auto_t *order = channel_request();
    struct child child;
    struct error err = {0};
    int to_agent = order ? start(&child, order, &err) : -1;
    if (to_agent < 0) {
        fputs(err.text, stderr);
        return SSH_FAILED;
    }
    sigset_t ended;
    sigemptyset(&ended);
    sigaddset(&ended, SIGCHLD);
    struct pollfd sources[] = {{CHANNEL_FD, POLLIN, 0}, {signals_open(&ended), POLLIN, 0}};
    int status;
    while (waitpid(child.pid, &status, WNOHANG) == 0) {
        poll(sources, COUNT_OF(sources), -1);
        signals_read(sources[1].fd, NULL);
        struct channel channel = {.fd = CHANNEL_FD};
        if (sources[0].revents && channel_fill(&channel) == 0) {
            frame_add(&channel.unread, FRAME_SIGNAL, (char[]){SIGKILL}, 1);
            sources[0].fd = -1;
        }
        file_write_all(to_agent, channel.unread.data, channel.unread.length);
        text_free(&channel.unread);
        if (sources[0].fd < 0) /* the agent may still wait for the rest of a frame */
            close_at(&to_agent);
    }
    child_release(&child); /* the proxy of a connection master stays in ssh's process group */
    return status_exit_code(status);
}

/* Parts of ssh's errors; and the cause and the fix. The first row that matches wins. */
#define CHECK_THE_HOST "\ncheck that the host is up, and its HostName and Port in ~/.ssh/config"
static const char *const known_failures[][2] = {
    {"IDENTIFICATION HAS CHANGED",
     "its host key has changed\nif that is expected, run ssh-keygen -R HOST, and then ssh HOST"},
    {"Host key verification failed",
     "its host key is unknown\nrun ssh HOST once, and confirm the key"},
    {"Permission denied (|Too many authentication failures",
     "it accepts none of your keys\nrun ssh-copy-id HOST, or ssh-add for a key with a passphrase; "
     "check the user's name too"},
    {"Could not resolve hostname|Name or service not known|failure in name resolution",
     "it is unreachable: the name does not resolve\ncheck the spelling, or give it a HostName in "
     "~/.ssh/config"},
    {"Connection refused", "it is unreachable: the connection was refused" CHECK_THE_HOST},
    {"timed out|No route to host|Network is unreachable|open failed",
     "it is unreachable: there is no answer" CHECK_THE_HOST},
    {AGENT, "it has an older release of gpulaunch\ninstall gpulaunch " GPULAUNCH_VERSION " there"},
};

static const char *find_failure(const char *output)
{
    FOR_ARRAY (row, known_failures, COUNT_OF(known_failures))
        if (contains_any(output, (*row)[0]))
            return (*row)[1];
    return starts_with(output, NO_PROGRAM) ? output : NULL;
}

char *ssh_explain(const char *output, int exit_code)
{
    AUTO_FREE char *last = copy_until(last_lines(output, 1), "\r\n");
    const char *known = find_failure(exit_code == SSH_FAILED ? output : last);
    if (exit_code == EXIT_NOT_FOUND && strstr(last, "not found"))
        known = "it has no gpulaunch\ninstall it there, at the same path as here or in a folder of "
                "this PATH";
    if (known)
        return xstrdup(known);
    return xformat("the connection ended with exit code %d%s%.300s\nmake ssh HOST gpulaunch "
                   "--version work without a question",
                   exit_code, *last ? ": " : "", last);
}

bool ssh_was_turned_away(const char *output)
{
    return !find_failure(output) &&
           contains_any(output, "_exchange_identification|Connection closed by|Connection reset");
}
