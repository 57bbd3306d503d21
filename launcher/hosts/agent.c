#include "launcher/hosts/agent.h"

#include "base/abstract_socket.h"
#include "base/conn.h"
#include "base/host.h"
#include "base/spawn.h"
#include "launcher/cluster/frame.h"
#include "launcher/cluster/host_node.h"
#include "launcher/job/detach.h"
#include "launcher/records/folder.h"

#define MOST_UNSENT ((size_t)1 << 20) /* beyond this the ranks wait, as for a slow terminal */
#define SECONDS_OF_SILENCE 15         /* after which they no longer wait for the connection */
#define MOST_KEPT ((size_t)16 << 20)  /* further output then goes only to the file */
#define SECONDS_FOR_THE_LOG 600
#define MOST_LAST_READS 64 /* a server that the job has started may go on writing */
/* The start of a line waits for its end. A progress bar has none, so it waits less. */
#define LONGEST_LINE ((size_t)1 << 20)
#define SECONDS_FOR_A_LINE 5
#define SECONDS_FOR_A_BAR 0.1

struct output {
    struct conn conn;
    int fd;
    struct source source;
    struct text held;
    double held_since;
};

/* The connection. */
static struct conn *input; /* NULL once it is lost, or the other side wants nothing more */
static int to;
static struct text unsent;
static double heard_at;
static size_t skipped; /* bytes of output that were not sent, and not yet reported */

/* This host's launcher. */
static struct label id;
static struct strv argv, env;
static struct child launcher;
static struct output *outputs[2];
static struct conn *news;
static const char *log_path = "";
static bool keeps_log;

static void flush(void *unused)
{
    (void)unused;
    ssize_t sent = write(to, unsent.data, unsent.length);
    if (sent >= 0)
        text_drop_front(&unsent, (size_t)sent);
    else if (errno != EAGAIN) /* the input may still bring the order to kill the job */
        text_free(&unsent);
}

static void send_message(enum style style, const char *text)
{
    frame_add_json(&unsent, FRAME_NEWS,
                   json_pack("{so si}", "say", encode_text(text), "style", style));
}

static void report_skipped(void)
{
    if (!skipped)
        return;
    AUTO_FREE char *text = xformat(
        "%s of output was not sent while the connection was down; all of it is in '%s' there",
        show_size(skipped).text, log_path);
    send_message(STYLE_WARNING, text);
    skipped = 0;
}

static void send_held(struct output *output, size_t length)
{
    if (!length)
        return;
    bool is_copy = input && unsent.length <= MOST_UNSENT;
    writer_write(output->fd, &output->source, output->held.data, length,
                 is_copy ? WRITE_COPY : WRITE_ONLY_COPY_NOW);
    if (unsent.length > MOST_KEPT) {
        skipped += length;
        keeps_log = true;
    } else {
        report_skipped();
        frame_add(&unsent, output->fd == STDOUT_FILENO ? FRAME_STDOUT : FRAME_STDERR,
                  output->held.data, length);
    }
    text_drop_front(&output->held, length);
    output->held_since = loop_now();
}

static void on_output(struct conn *conn)
{
    struct output *output = (struct output *)conn;
    struct text *unread = &conn->channel.unread;
    const char *bytes = text_get(unread);
    size_t before = output->held.length;
    if (!before)
        output->held_since = loop_now();
    text_add(&output->held, bytes, unread->length);
    const char *newline = memrchr(bytes, '\n', unread->length);
    if (newline)
        send_held(output, before + (size_t)(newline + 1 - bytes));
    text_free(unread);
}

static void pace(struct output *output)
{
    const struct text *held = &output->held;
    bool ranks_wait = unsent.length > MOST_UNSENT && loop_now() < heard_at + SECONDS_OF_SILENCE;
    loop_watch_for(output->conn.watch, !output->conn.ended && !ranks_wait, false);
    double patience =
        memchr(text_get(held), '\r', held->length) ? SECONDS_FOR_A_BAR : SECONDS_FOR_A_LINE;
    if (ranks_wait)
        output->held_since = loop_now();
    else if (loop_now() >= output->held_since + patience || held->length >= LONGEST_LINE)
        send_held(output, held->length);
}

static void on_news(struct conn *conn)
{
    for (struct frame frame = {0}; frame_take(&conn->channel.unread, &frame);) {
        frame_add(&unsent, frame.kind, frame.body.data, frame.body.length);
        json_auto_t *said = json_loads(frame.body.data, 0, NULL);
        if (json_object_get(said, "say"))
            say_as(VERBOSITY_QUIET, (enum style)field_int(said, "style"), field_text(said, "say"));
    }
}

static void on_answer(struct conn *conn)
{
    for (json_t *answer; (answer = channel_next(&conn->channel));)
        frame_add_json(&unsent, FRAME_NEWS, answer);
}

static int start(const char *folder, struct error *err)
{
    static const struct conn_kind output_kind = {sizeof(struct output), .received = on_output};
    static const struct conn_kind news_kind = {sizeof(struct conn), .received = on_news};
    const char *part_of = or_empty(env_get(env.items, HOST_NODE_VARIABLE));
    bool is_check = !*part_of;
    const struct log_file *log = is_check ? NULL : detach_create_log(env.items, id.text);
    if (log) {
        writer_use_log();
        writer_inspect();
        log_path = log->path;
    }
    AUTO_FREE char *words = xformat("%s %s %s", id.text, part_of, log_path);
    env_set(&env, HOST_NODE_VARIABLE, "%s", words);
    if (chdir(folder) == 0)
        env_set(&env, "PWD", "%s", folder);
    else if (!is_check)
        return FAIL(err, EXIT_SETUP,
                    "cannot enter the folder '%s': %s\ngpulaunch copies no files; mount or copy "
                    "the folder at the same path",
                    folder, strerror(errno));
    struct spawn spawn = {.argv = argv.items, .env = env.items, .fds = {SPAWN_NULL}};
    int ends[2];
    /* A rank can open /dev/stdout only if it is a pipe. */
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        if (pipe2(ends, O_CLOEXEC) < 0 || !(outputs[fd - 1] = conn_open(*ends, &output_kind, NULL)))
            return FAIL(err, EXIT_SETUP, "cannot start; " SEE_LIMITS);
        outputs[fd - 1]->fd = fd;
        outputs[fd - 1]->source.prefix = "";
        spawn.fds[fd] = ends[1];
    }
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0 ||
        !(news = conn_open(*ends, &news_kind, NULL)))
        return FAIL(err, EXIT_SETUP, "cannot start; " SEE_LIMITS);
    spawn.fds[AGENT_FD] = ends[1];
    int result = spawn_child(&spawn, &launcher, err);
    close(ends[1]); /* the news ends when the last of the launcher's processes does */
    return result;
}

static void ask_launcher(const struct text *line)
{
    static const struct conn_kind kind = {sizeof(struct conn), .received = on_answer};
    static struct conn *control;
    if (!control)
        control = conn_open(abstract_connect(make_label(JOB_LOCK_PREFIX "%s", id.text).text), &kind,
                            NULL);
    if (control)
        conn_write(control, line->data, line->length);
}

static void obey(enum frame_kind kind, struct text *body)
{
    struct error err;
    if (kind == FRAME_WORD) {
        strv_add(&argv, body->data);
    } else if (kind == FRAME_VARIABLE) {
        env_merge(&env, &(struct strv){&body->data, 1});
    } else if (kind == FRAME_START && start(body->data, &err) < 0) {
        send_message(STYLE_BAD, err.text);
        frame_add(&unsent, FRAME_EXIT, (char[]){EXIT_SETUP}, 1);
    } else if (kind == FRAME_SIGNAL && launcher.running) {
        kill(launcher.pid, *body->data);
    } else if (kind == FRAME_ASK) {
        ask_launcher(body);
    } else if (kind == FRAME_PROCEED && news) {
        conn_write(news, body->data, body->length);
    } else if (kind == FRAME_PING && !unsent.length) {
        frame_add(&unsent, FRAME_PING, NULL, 0);
    }
}

static void on_input(struct conn *conn)
{
    bool is_done = false;
    heard_at = loop_now();
    for (struct frame frame = {0}; frame_take(&conn->channel.unread, &frame);) {
        obey(frame.kind, &frame.body);
        is_done |=
            frame.kind == FRAME_DONE || (frame.kind == FRAME_SIGNAL && *frame.body.data == SIGKILL);
    }
    if (!conn->ended && !is_done)
        return;
    conn_close(input);
    input = NULL;
    if (is_done || !launcher.pid)
        return;
    shutdown(news->channel.fd, SHUT_WR); /* a launcher that still waits for the others stops */
    keeps_log = true;
    say_warning("the connection to the launcher of all hosts was lost; the job goes on");
}

static void finish_launcher(void)
{
    int status = 0;
    waitpid(launcher.pid, &status, 0);
    launcher.running = false;
    child_release(&launcher);
    FOR_ARRAY (output, outputs, COUNT_OF(outputs)) {
        for (int reads = 0; reads < MOST_LAST_READS && conn_read(&(*output)->conn); reads++)
            ;
        send_held(*output, (*output)->held.length);
        conn_close(&(*output)->conn);
    }
    report_skipped();
    frame_add(&unsent, FRAME_EXIT, (char[]){(char)status_exit_code(status)}, 1);
}

static void remove_files(void)
{
    AUTO_STRV struct strv files = writer_files();
    AUTO_FREE char *records = record_main_folder(env.items);
    if (records)
        strv_addf(&files, "%s/%s.json", records, id.text);
    FOR_EACH (file, files)
        unlink(*file);
}

static void say_hello(void)
{
    json_t *variables = json_object();
    for (char **entry = environ; *entry; entry++) {
        AUTO_FREE char *name = copy_until(*entry, "=");
        json_object_set_new(variables, name, json_integer(text_checksum(*entry)));
        /* Every host gets the same options, whatever its login sets. */
        int option = option_of_variable(*entry);
        if (option < 0 || option == OPT_GPUS)
            strv_add(&env, *entry);
    }
    frame_add_json(&unsent, FRAME_HELLO,
                   json_pack("{ss ss sb so}", "version", GPULAUNCH_VERSION, "id", id.text,
                             "is_here", getenv(HOST_NODE_VARIABLE) != NULL, "variables",
                             variables));
}

int agent_helper_main(void)
{
    static const struct conn_kind kind = {sizeof(struct conn), .received = on_input};
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL); /* the launcher would not act on one that is ignored */
    signals_take_over();
    id = make_label("%.8s", random_uuid().text);
    if (loop_open(&(struct error){0}) < 0)
        return EXIT_SETUP;
    input = conn_open(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, SPAWN_FDS), &kind, NULL);
    to = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, SPAWN_FDS);
    struct fd_watch *to_watch = loop_watch(to, flush, NULL);
    if (!to_watch)
        return EXIT_SETUP;
    AUTO_CLOSE int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    say_hello();
    while (input || launcher.running) {
        if (!input)
            text_free(&unsent);
        for (int i = 0; launcher.running && i < 2; i++)
            pace(outputs[i]);
        loop_watch_for(to_watch, false, unsent.length > 0);
        loop_turn(INFINITY);
        if (launcher.running && news->ended)
            finish_launcher();
    }
    writer_flush(keeps_log ? SECONDS_FOR_THE_LOG : 1);
    if (!keeps_log)
        remove_files();
    _exit(0); /* at once, or the writer's thread could create the file again */
}
