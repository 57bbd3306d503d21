#include "launcher/hosts/agent.h"

#include "base/abstract_socket.h"
#include "base/conn.h"
#include "base/host.h"
#include "base/spawn.h"
#include "launcher/cluster/frame.h"
#include "launcher/cluster/host_node.h"
#include "launcher/job/detach.h"
#include "launcher/records/folder.h"

#define MOST_UNSENT ((size_t)2 << 20) /* beyond this the ranks wait, as for a slow terminal */
#define SECONDS_OF_SILENCE 15         /* after which they no longer wait for the connection */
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

static struct {
    struct label id;
    struct conn *input;
    int to;
    struct fd_watch *to_watch; /* NULL once the connection is lost */
    struct text unsent;
    double heard_at;
    size_t skipped; /* bytes of output that were not sent, and not yet reported */
    bool keeps_log;
    bool is_done; /* the other side wants nothing more */

    struct strv argv, env;
    struct child launcher;
    struct output *outputs[2];
    struct conn *news, *proceed, *control;
    const char *log;
} self;

static void flush(void *unused)
{
    (void)unused;
    ssize_t sent = write(self.to, self.unsent.data, self.unsent.length);
    if (sent > 0)
        text_drop_front(&self.unsent, (size_t)sent);
    else if (sent == 0 || errno == EAGAIN)
        return;
    else /* the input may still bring the order to kill the job */
        loop_unwatch(&self.to_watch);
}

static void send_frame(enum frame_kind kind, const char *bytes, size_t length)
{
    if (self.to_watch)
        frame_add(&self.unsent, kind, bytes, length);
}

static void send_message(enum style style, char *text)
{
    frame_add_json(&self.unsent, FRAME_NEWS,
                   json_pack("{so si si}", "say", encode_text(text), "least", 0, "style", style));
    free(text);
}

static bool is_full(void)
{
    return self.to_watch && self.unsent.length > MOST_UNSENT;
}

static bool ranks_wait(void)
{
    return is_full() && loop_now() < self.heard_at + SECONDS_OF_SILENCE;
}

static void report_skipped(void)
{
    if (self.skipped)
        send_message(STYLE_WARNING,
                     xformat("%s of output was not sent while the connection was down; all of it "
                             "is in '%s' there",
                             show_size(self.skipped).text, self.log));
    self.skipped = 0;
}

static void send_output(struct output *output, size_t length)
{
    if (!length)
        return;
    if (is_full() && !ranks_wait()) {
        self.skipped += length;
        self.keeps_log = true;
    } else {
        report_skipped();
        send_frame(output->fd == STDOUT_FILENO ? FRAME_STDOUT : FRAME_STDERR, output->held.data,
                   length);
    }
    text_drop_front(&output->held, length);
    output->held_since = loop_now();
}

static void on_output(struct conn *conn)
{
    struct output *output = (struct output *)conn;
    struct text *unread = &conn->channel.unread;
    const char *bytes = text_get(unread);
    bool is_copy = self.to_watch && !is_full();
    writer_write(output->fd, &output->source, bytes, unread->length,
                 is_copy ? WRITE_COPY : WRITE_ONLY_COPY_NOW);
    if (!output->held.length)
        output->held_since = loop_now();
    text_add(&output->held, bytes, unread->length);
    const char *newline = memrchr(bytes, '\n', unread->length);
    if (newline)
        send_output(output, output->held.length - (size_t)(bytes + unread->length - newline - 1));
    text_free(unread);
}

/* Returns when to look again. */
static double release_held(struct output *output)
{
    const struct text *held = &output->held;
    loop_watch_for(output->conn.watch, !output->conn.ended && !ranks_wait(), false);
    if (!held->length || ranks_wait())
        return INFINITY;
    bool is_bar = memchr(held->data, '\r', held->length);
    double due = output->held_since + (is_bar ? SECONDS_FOR_A_BAR : SECONDS_FOR_A_LINE);
    if (loop_now() >= due || held->length >= LONGEST_LINE)
        send_output(output, held->length);
    return due;
}

static void on_news(struct conn *conn)
{
    for (struct frame frame = {0}; frame_take(&conn->channel.unread, &frame);) {
        send_frame(frame.kind, frame.body.data, frame.body.length);
        json_auto_t *news = json_loads(frame.body.data, 0, NULL);
        if (json_object_get(news, "say"))
            say_as(VERBOSITY_QUIET, (enum style)field_int(news, "style"), field_text(news, "say"));
    }
}

static void on_answer(struct conn *conn)
{
    for (json_t *answer; (answer = channel_next(&conn->channel));)
        frame_add_json(&self.unsent, FRAME_NEWS, answer);
}

/* Returns our end, and puts the launcher's into `theirs`. */
static void *open_pair(const struct conn_kind *kind, int *theirs)
{
    int ends[2] = {-1, -1};
    /* A rank can open /dev/stdout only if it is a pipe. */
    if (kind->received == on_output)
        (void)!pipe2(ends, O_CLOEXEC);
    else
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
    *theirs = ends[1];
    return conn_open(ends[0], kind, NULL);
}

static int start(const char *folder, struct error *err)
{
    static const struct conn_kind output_kind = {sizeof(struct output), .received = on_output};
    static const struct conn_kind news_kind = {sizeof(struct conn), .received = on_news};
    bool is_check = same_text(self.argv.items[1], "check");
    if (chdir(folder) == 0)
        env_set(&self.env, "PWD", "%s", folder);
    else if (!is_check)
        return FAIL(err, EXIT_SETUP,
                    "cannot enter the folder '%s': %s\ngpulaunch copies no files; mount or copy "
                    "the folder at the same path",
                    folder, strerror(errno));
    const struct log_file *log = is_check ? NULL : detach_create_log(self.env.items, self.id.text);
    if (log) {
        writer_use_log();
        writer_inspect();
        self.log = log->path;
    }
    AUTO_FREE char *part_of = xstrdup(or_empty(env_get(self.env.items, HOST_NODE_VARIABLE)));
    env_set(&self.env, HOST_NODE_VARIABLE, "%s %s %s", self.id.text, part_of, self.log);
    struct spawn spawn = {.argv = self.argv.items, .env = self.env.items, .fds = {SPAWN_NULL}};
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        struct output *output = self.outputs[fd - 1] = open_pair(&output_kind, &spawn.fds[fd]);
        if (!output)
            return FAIL(err, EXIT_SETUP, "cannot start; " SEE_LIMITS);
        output->fd = fd;
        output->source.prefix = "";
    }
    self.news = open_pair(&news_kind, &spawn.fds[NEWS_FD]);
    self.proceed = open_pair(&news_kind, &spawn.fds[PROCEED_FD]);
    if (!self.news || !self.proceed)
        return FAIL(err, EXIT_SETUP, "cannot start; " SEE_LIMITS);
    int result = spawn_child(&spawn, &self.launcher, err);
    for (int fd = STDOUT_FILENO; fd < SPAWN_FDS; fd++)
        close(spawn.fds[fd]);
    return result;
}

static void ask_launcher(const struct text *line)
{
    static const struct conn_kind kind = {sizeof(struct conn), .received = on_answer};
    if (!self.control)
        self.control = conn_open(
            abstract_connect(make_label(JOB_LOCK_PREFIX "%s", self.id.text).text), &kind, NULL);
    if (self.control)
        conn_write(self.control, line->data, line->length);
}

static void obey(const struct frame *frame)
{
    const char *body = text_get(&frame->body);
    struct error err;
    if (frame->kind == FRAME_WORD) {
        strv_add(&self.argv, body);
    } else if (frame->kind == FRAME_VARIABLE) {
        env_merge(&self.env, &(struct strv){(char *[]){(char *)body}, 1});
    } else if (frame->kind == FRAME_START && start(body, &err) < 0) {
        send_message(STYLE_BAD, xstrdup(err.text));
        send_frame(FRAME_EXIT, (char[]){EXIT_SETUP}, 1);
    } else if (frame->kind == FRAME_SIGNAL) {
        self.is_done |= *body == SIGKILL;
        if (self.launcher.running)
            kill(self.launcher.pid, *body);
    } else if (frame->kind == FRAME_ASK) {
        ask_launcher(&frame->body);
    } else if (frame->kind == FRAME_PROCEED && self.proceed) {
        conn_write(self.proceed, body, frame->body.length);
    } else if (frame->kind == FRAME_PING && !self.unsent.length) {
        send_frame(FRAME_PING, NULL, 0);
    }
    self.is_done |= frame->kind == FRAME_DONE;
}

static void on_input(struct conn *conn)
{
    self.heard_at = loop_now();
    for (struct frame frame = {0}; frame_take(&conn->channel.unread, &frame);)
        obey(&frame);
    if (!conn->ended && !self.is_done)
        return;
    loop_unwatch(&self.to_watch);
    close_at(&self.to);
    conn_close(self.proceed);
    self.proceed = NULL;
    if (conn->ended && !self.is_done && self.launcher.pid) {
        self.keeps_log = true;
        say_warning("the connection to the launcher of all hosts was lost; the job goes on");
    }
}

/* The news ends when the last of the launcher's processes does. */
static void finish_launcher(void)
{
    int status = 0;
    waitpid(self.launcher.pid, &status, 0);
    child_ended(&self.launcher, status);
    child_release(&self.launcher);
    FOR_ARRAY (output, self.outputs, COUNT_OF(self.outputs)) {
        for (int reads = 0; reads < MOST_LAST_READS && conn_read(&(*output)->conn); reads++)
            ;
        send_output(*output, (*output)->held.length);
        text_free(&(*output)->held);
        conn_close(&(*output)->conn);
    }
    report_skipped();
    send_frame(FRAME_EXIT, (char[]){(char)status_exit_code(status)}, 1);
}

static void remove_files(void)
{
    AUTO_STRV struct strv files = writer_files();
    AUTO_FREE char *records = record_main_folder(self.env.items);
    if (records)
        strv_addf(&files, "%s/%s.json", records, self.id.text);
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
            strv_add(&self.env, *entry);
    }
    frame_add_json(&self.unsent, FRAME_HELLO,
                   json_pack("{ss ss so}", "version", GPULAUNCH_VERSION, "id", self.id.text,
                             "variables", variables));
}

int agent_helper_main(void)
{
    static const struct conn_kind kind = {sizeof(struct conn), .received = on_input};
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL); /* the launcher would not act on one that is ignored */
    signals_take_over();
    self.id = make_label("%.8s", random_uuid().text);
    self.log = "";
    struct error err;
    if (loop_open(&err) < 0)
        return EXIT_SETUP;
    self.input = conn_open(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, SPAWN_FDS), &kind, NULL);
    self.to = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, SPAWN_FDS);
    if (!self.input || !(self.to_watch = loop_watch(self.to, flush, NULL)))
        return EXIT_SETUP;
    AUTO_CLOSE int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    say_hello();
    while (self.launcher.running || !(self.input->ended || self.is_done)) {
        double wake_at = INFINITY;
        if (self.launcher.running && self.news->ended)
            finish_launcher();
        for (int i = 0; self.launcher.running && i < 2; i++)
            wake_at = fmin(wake_at, release_held(self.outputs[i]));
        if (self.to_watch)
            loop_watch_for(self.to_watch, false, self.unsent.length > 0);
        if (self.launcher.running || !(self.input->ended || self.is_done))
            loop_turn(wake_at);
    }
    writer_flush(self.keeps_log ? SECONDS_FOR_THE_LOG : 1);
    if (self.launcher.pid && !self.keeps_log)
        remove_files();
    return 0;
}
