#include "launcher/hosts/hosts.h"

#include "base/file.h"
#include "base/host.h"
#include "base/secret.h"
#include "launcher/cluster/frame.h"
#include "launcher/hosts/ssh.h"

/* By default, sshd drops new connections while 10 have not yet logged in. */
#define MOST_LOGINS 8
#define SECONDS_OF_A_LOGIN 2 /* one that takes longer most likely waits for a dead host */
#define MOST_TRIES 6
#define SECONDS_TO_ANSWER 30  /* before the start */
#define SECONDS_OF_SILENCE 15 /* after it; this gives up a host only if the job is ending */
#define PING_EVERY 2
#define MOST_QUEUED ((size_t)4 << 20) /* for the console */
#define WIDEST_NAMES 24

static struct hosts *in_use; /* for signals */

static void send_text(struct host *host, struct text *frames)
{
    if (host->helper.link)
        conn_write(host->helper.link, frames->data, frames->length);
    text_free(frames);
}

static void send_frame(struct host *host, enum frame_kind kind, const char *body)
{
    struct text frame = {0};
    frame_add(&frame, kind, body, strlen(body));
    send_text(host, &frame);
}

bool host_ask(struct host *host, const char *question)
{
    if (host->state == HOST_RUNNING)
        send_frame(host, FRAME_ASK, make_label("{\"ask\": \"%s\"}\n", question).text);
    return host->state == HOST_RUNNING;
}

struct host *hosts_leader(const struct hosts *hosts)
{
    FOR_EACH (host, *hosts)
        if (!host->is_lost)
            return host;
    return NULL;
}

/* Connecting */

static void connect_host(const struct config *config, struct host *host)
{
    struct error err;
    host->state = HOST_CONNECTING;
    host->since = loop_awake();
    host->tries++;
    if (helper_start(&host->helper,
                     &(struct helper_spec){.name = "ssh", .scope = SCOPE_JOB, .env = environ},
                     &err) < 0) {
        helper_close(&host->helper);
        host->problem = xstrdup(err.text);
        host->state = HOST_CLOSED;
        return;
    }
    job_sessions.count--; /* or the helper would not be spared when this launcher is killed */
    FOR_EACH (word, config->ssh)
        send_frame(host, FRAME_WORD, *word);
    send_frame(host, FRAME_WORD, host->listed->name);
    AUTO_FREE char *program = file_link("/proc/self/exe");
    AUTO_FREE char *path = copy_until(or_empty(env_get(config->env, "PATH")), "\n");
    AUTO_FREE char *lines = xformat("%s\n%s\n", or_empty(program), path);
    send_frame(host, FRAME_START, lines);
}

/* The variables of another machine's login, or NULL. */
static const json_t *other_variables(const struct hosts *hosts)
{
    FOR_EACH (host, *hosts)
        if (host->hello && !host->is_here)
            return json_object_get(host->hello, "variables");
    return NULL;
}

/* This machine starts last, since its variables depend on those of the others. */
static void advance_logins(struct hosts *hosts)
{
    int logins = 0;
    bool is_settled = true;
    FOR_EACH (host, *hosts) {
        logins += host->state == HOST_CONNECTING && loop_awake() < host->since + SECONDS_OF_A_LOGIN;
        is_settled &= host->state > HOST_CONNECTING;
    }
    FOR_EACH (host, *hosts) {
        if (host->state == HOST_WAITING && loop_awake() >= host->since && logins++ < MOST_LOGINS)
            connect_host(hosts->request.config, host);
        if (host->state != HOST_GREETED)
            continue;
        const json_t *others = host->is_here ? other_variables(hosts) : NULL;
        if (host->is_here && !others && !is_settled)
            continue;
        struct text frames = {0};
        request_write(&frames, &hosts->request, (size_t)(host - hosts->items), others);
        send_text(host, &frames);
        host->state = HOST_RUNNING;
    }
}

/* Receiving */

static void take_hello(struct host *host, const char *text)
{
    host->hello = json_loads(text, 0, NULL);
    host->state = HOST_GREETED;
    /* From now on the helper must outlive this process. */
    kill_pipe_release(&host->helper.child.kill_pipe);
    const char *version = field_text(host->hello, "version");
    if (same_text(version, GPULAUNCH_VERSION))
        return;
    host->problem = xformat("it has another release of gpulaunch, %.20s\ninstall " GPULAUNCH_VERSION
                            " there, as on this machine",
                            version);
    host->state = HOST_EXITED;
}

static void take_stage(struct host *host, json_t *news)
{
    json_decref(host->stage);
    host->stage = json_incref(news);
    json_int_t gpus = field_int(news, "gpus");
    if (*field_text(news, "problem"))
        set_text(&host->problem, field_text(news, "problem"));
    else if (gpus > 0 && gpus < MIN(host->listed->slots, field_int(news, "ranks")))
        host->problem = xformat("it has too few GPUs: %lld for slots=%d\nlower its slots in the "
                                "hostfile",
                                gpus, host->listed->slots);
}

static void take_news(struct hosts *hosts, struct host *host, const char *text)
{
    json_auto_t *news = json_loads(text, 0, NULL);
    bool is_routine = field_int(news, "least") == VERBOSITY_NORMAL;
    if (json_object_get(news, "stage")) {
        take_stage(host, news);
    } else if (!json_object_get(news, "say")) {
        if (json_object_get(news, "end"))
            host->end = json_incref(json_object_get(news, "end"));
        if (!hosts->has_begun && !host->problem &&
            json_is_object(json_object_get(host->end, "cause")))
            host->problem = xstrdup(field_text(json_object_get(host->end, "cause"), "message"));
        if (hosts->on_news)
            hosts->on_news(hosts->context, host, news);
    } else if (host->end && field_int(news, "style") != STYLE_WARNING) {
        return; /* the result is printed once, at the very end */
    } else if (!hosts->has_begun && field_int(news, "style") == STYLE_BAD) {
        set_text(&host->problem, field_text(news, "say"));
    } else if (!is_routine || !hosts->has_begun || hosts->request.config->verbose ||
               host == hosts_leader(hosts)) {
        host_messages_add(&hosts->messages, (int)(host - hosts->items), news, !is_routine);
    }
}

static void take_frame(struct hosts *hosts, struct host *host, const struct frame *frame)
{
    const struct text *body = &frame->body;
    bool is_check = hosts->request.config->command_id == COMMAND_CHECK;
    if (frame->kind == FRAME_HERE) {
        host->is_here = true;
    } else if (frame->kind == FRAME_HELLO && !host->hello) {
        take_hello(host, body->data);
    } else if (frame->kind == FRAME_NEWS) {
        take_news(hosts, host, body->data);
    } else if (frame->kind == FRAME_STDOUT && is_check) {
        text_add(&host->printed, body->data, body->length);
    } else if (frame->kind == FRAME_STDOUT || frame->kind == FRAME_STDERR) {
        int fd = frame->kind == FRAME_STDOUT ? STDOUT_FILENO : STDERR_FILENO;
        writer_write(fd, &host->sources[fd - 1], body->data, body->length, WRITE_ONLY_COPY_NOW);
    } else if (frame->kind == FRAME_EXIT) {
        host->exit_code = (unsigned char)*body->data;
        host->state = HOST_EXITED;
    }
    if (host->state == HOST_EXITED)
        send_frame(host, FRAME_DONE, "");
}

/* The helper is killed first, or it would tell the host to kill the job. */
static void close_host(struct hosts *hosts, struct host *host, const char *why)
{
    bool is_early = host->state < HOST_EXITED;
    helper_close(&host->helper);
    host->state = HOST_CLOSED;
    if (!is_early)
        return;
    host->is_lost = hosts->has_begun;
    if (host->is_lost)
        say_warning("lost the connection to %s: %s\nthe job may go on there; its output is kept, "
                    "and ssh %s gpulaunch logs %s prints it",
                    host->listed->name, why, host->listed->name, field_text(host->hello, "id"));
    else if (!host->problem)
        host->problem = xstrdup(why);
}

static void note_end_of_ssh(struct hosts *hosts, struct host *host)
{
    const char *output = text_get(&host->helper.output);
    if (!host->hello && host->tries < MOST_TRIES && ssh_was_turned_away(output)) {
        helper_close(&host->helper);
        host->state = HOST_WAITING;
        host->since = loop_awake() + (0.1 * host->tries * host->tries);
        return;
    }
    AUTO_FREE char *why = host->hello
                              ? copy_until(last_lines(output, 1), "\r\n")
                              : ssh_explain(output, status_exit_code(host->helper.child.status));
    close_host(hosts, host, text_or(why, "the connection has ended"));
}

static void judge_silence(struct hosts *hosts, struct host *host)
{
    int limit = hosts->has_begun ? SECONDS_OF_SILENCE : SECONDS_TO_ANSWER;
    bool was_silent = host->is_silent;
    host->is_silent = loop_awake() > host->since + limit;
    if (host->is_silent && !hosts->has_begun)
        close_host(hosts, host, "it does not answer\nmake ssh HOST true return without a question");
    else if (host->is_silent && hosts->is_ending)
        close_host(hosts, host, "it does not answer");
    else if (host->is_silent && !was_silent)
        say_warning("the connection to %s has been silent for %d s; the job does not depend on it",
                    host->listed->name, limit);
}

static void serve(struct hosts *hosts, struct host *host, bool console_is_full)
{
    struct helper *helper = &host->helper;
    struct conn *link = helper->link;
    while (!helper->child.running && (conn_read(link) || conn_read(helper->printed)))
        ;
    if (host->hello && (helper->heard_at > 0 || console_is_full))
        host->since = loop_awake();
    helper->heard_at = 0;
    for (struct frame frame = {0}; frame_take(&link->channel.unread, &frame);) {
        host->since = loop_awake();
        take_frame(hosts, host, &frame);
    }
    loop_watch_for(link->watch, !link->ended && !console_is_full, link->unsent.length > 0);
    if (helper->child.running)
        judge_silence(hosts, host);
    else
        note_end_of_ssh(hosts, host);
}

/* Stopping */

static void signal_hosts(int signal)
{
    FOR_EACH (host, *in_use)
        if (host->state == HOST_RUNNING)
            send_frame(host, FRAME_SIGNAL, (char[]){(char)signal, '\0'});
}

/* From now on a host that stays silent is given up. */
static void begin_end(struct hosts *hosts)
{
    FOR_EACH (host, *hosts) {
        if (host->state < HOST_RUNNING)
            close_host(hosts, host, "");
        if (!hosts->is_ending)
            host->since = loop_awake();
    }
    hosts->is_ending = true;
}

static void forward_stop(struct hosts *hosts)
{
    struct stop_requests stop = *supervisor_stop_requests();
    bool is_new = stop.latest == SIGINT ? stop.ctrl_cs != hosts->forwarded.ctrl_cs
                                        : stop.count != hosts->forwarded.count;
    if (!is_new && stop.first == hosts->forwarded.first)
        return;
    signal_hosts(stop.latest);
    begin_end(hosts);
    hosts->forwarded = stop;
}

static void on_pause(void *unused)
{
    (void)unused;
    if (loop_is_paused())
        say_warning("Ctrl-Z does not pause a job on --hosts; it goes on, and fg returns to it");
}

bool hosts_step(struct hosts *hosts)
{
    forward_stop(hosts);
    advance_logins(hosts);
    bool pings = loop_awake() >= hosts->ping_at;
    if (pings)
        hosts->ping_at = loop_awake() + PING_EVERY;
    bool any_open = false;
    FOR_EACH (host, *hosts) {
        if (pings && host->hello)
            send_frame(host, FRAME_PING, "");
        any_open |= host->state != HOST_CLOSED;
    }
    if (any_open)
        supervisor_wait(INFINITY);
    /* After a stop signal, supervisor_flush_output decides how long the console may take. */
    bool console_is_full =
        !hosts->forwarded.first && !writer_flush(0) && writer_backlog().only_copy > MOST_QUEUED;
    FOR_EACH (host, *hosts) {
        if (host->helper.link)
            serve(hosts, host, console_is_full);
        if (hosts->has_begun && host->state >= HOST_EXITED && !host->is_lost)
            begin_end(hosts);
    }
    if (hosts->has_begun)
        host_messages_print(&hosts->messages, &hosts->request.config->hosts, !any_open);
    return any_open;
}

/* Starting */

/* Hosts with the same problem share a row. */
static char *describe_problems(const struct hosts *hosts)
{
    AUTO_STRV struct strv names = {0};
    AUTO_STRV struct strv problems = {0};
    size_t count = 0;
    int width = 0;
    FOR_EACH (host, *hosts) {
        if (!host->problem || strv_has(&problems, host->problem))
            continue;
        AUTO_NUMBERS struct numbers nodes = {0};
        FOR_EACH (other, *hosts)
            if (same_text(other->problem, host->problem))
                numbers_add(&nodes, (int)(other - hosts->items));
        struct text list = {0};
        hosts_describe(&list, &hosts->request.config->hosts, &nodes);
        count += nodes.count;
        width = MAX(width, (int)MIN(WIDEST_NAMES, list.length));
        strv_take(&names, list.data);
        strv_add(&problems, host->problem);
    }
    AUTO_TEXT struct text rows = {0};
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        if (strlen(name) > (size_t)width) {
            text_printf(&rows, "\n%s", name);
            name = "";
        }
        AUTO_STRV struct strv lines = strv_split(problems.items[i], "\n");
        FOR_EACH (line, lines)
            text_printf(&rows, "\n%-*s  %s", width, line == lines.items ? name : "", *line);
    }
    if (!count)
        return NULL;
    return xformat("%zu of %zu host%s cannot take part, so nothing was started%s", count,
                   hosts->count, plural(hosts->count), text_get(&rows));
}

static size_t count_before_stage(const struct hosts *hosts, int stage)
{
    size_t count = 0;
    FOR_EACH (host, *hosts)
        count += host->state != HOST_CLOSED && field_int(host->stage, "stage") < stage;
    return count;
}

/* Returns the table, or NULL if all hosts go on. */
static char *pass_stage(struct hosts *hosts, int stage)
{
    for (size_t left; (left = count_before_stage(hosts, stage)); hosts_step(hosts))
        say_progress("waiting for %zu of %zu hosts", left, hosts->count);
    if (supervisor_stop_requests()->first)
        return xstrdup("");
    bool is_dry = hosts->request.config->dry_run;
    FOR_EACH (host, *hosts)
        if (host->state >= HOST_EXITED && !host->problem && (host->exit_code || !is_dry))
            host->problem = xformat("its launcher has exited with code %d", host->exit_code);
    char *table = describe_problems(hosts);
    AUTO_FREE char *line = table || is_dry ? NULL : encode_line(hosts->items[0].stage);
    for (size_t node = 0; line && node < hosts->count; node++)
        send_frame(&hosts->items[node], FRAME_PROCEED, line);
    return table;
}

char *hosts_start(struct hosts *hosts)
{
    const struct config *config = hosts->request.config;
    hosts->request.secret = random_uuid();
    FOR_EACH (listed, config->hosts)
        *APPEND(hosts->items, hosts->count) =
            (struct host){listed, .sources = {{.prefix = ""}, {.prefix = ""}}};
    in_use = hosts;
    supervisor_signal_ranks = signal_hosts;
    supervisor_on_pause(on_pause, NULL);
    char *table = pass_stage(hosts, 1);
    if (!table)
        table = pass_stage(hosts, 2);
    if (table) {
        if (*table)
            signal_hosts(SIGTERM);
        while (hosts_step(hosts))
            ;
        return table;
    }
    hosts->has_begun = true;
    bool is_node = false;
    FOR_EACH (host, *hosts)
        is_node |= host->is_here;
    request_say_kept_back(config, is_node, other_variables(hosts));
    host_messages_print(&hosts->messages, &config->hosts, true);
    return NULL;
}
