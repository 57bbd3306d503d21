#include "launcher/hosts/hosts.h"

#include "launcher/cluster/frame.h"
#include "launcher/hosts/ssh.h"

/* By default, sshd drops new connections while 10 have not yet logged in. */
#define MOST_LOGINS 8
#define SECONDS_OF_A_LOGIN 2 /* one that takes longer most likely waits for a dead host */
#define MOST_TRIES 6
#define SECONDS_TO_ANSWER 30          /* before the start */
#define SECONDS_OF_SILENCE 15         /* after it; this gives up a host only if the job is ending */
#define SECONDS_IN_A_HURRY 5          /* after a host's exit, or a second Ctrl-C */
#define MOST_QUEUED ((size_t)4 << 20) /* for the console */

struct hosts hosts;
static bool has_begun; /* all hosts have passed both stages */
static bool is_ending;

static void send_frame(struct host *host, enum frame_kind kind, const char *body)
{
    AUTO_TEXT struct text frame = {0};
    frame_add(&frame, kind, body, strlen(body));
    if (host->helper.link && host->state >= HOST_GREETED)
        conn_write(host->helper.link, frame.data, frame.length);
}

void host_ask(struct host *host, const char *question)
{
    send_frame(host, FRAME_ASK, make_label("{\"ask\": \"%s\"}\n", question).text);
}

struct host *hosts_leader(void)
{
    FOR_EACH (host, hosts)
        if (!host->is_lost)
            return host;
    return NULL;
}

/* Connecting */

/* The helper is killed, so it does not tell the host to kill the job. */
static void close_host(struct host *host, const char *why)
{
    bool is_early = host->state < HOST_EXITED;
    helper_close(&host->helper);
    host->state = HOST_CLOSED;
    host->is_lost = is_early && has_begun;
    if (host->is_lost)
        say_warning("lost the connection to %s: %s\nthe job may go on there; its output is kept, "
                    "and ssh %s gpulaunch logs %s prints it",
                    host->name, why, host->name, field_text(host->told, "id"));
    else if (is_early && !host->problem)
        host->problem = xstrdup(why);
}

static void connect_host(struct host *host)
{
    struct error err;
    host->state = HOST_CONNECTING;
    host->since = loop_awake();
    host->tries++;
    if (helper_start(&host->helper, &(struct helper_spec){"ssh", SCOPE_JOB, .env = environ}, &err) <
        0) {
        close_host(host, err.text);
        return;
    }
    job_sessions.count--; /* or the helper would not be spared when this launcher is killed */
    helper_send(&host->helper,
                json_pack("{so ss so}", "command", encode_texts(&request.config->ssh), "host",
                          host->name, "path", encode_text(env_get(request.config->env, "PATH"))));
}

/* This machine starts after another host, since its variables depend on that one's. */
static void advance_logins(void)
{
    int logins = 0;
    bool is_settled = true;
    FOR_EACH (host, hosts) {
        logins += host->state == HOST_CONNECTING && loop_awake() < host->since + SECONDS_OF_A_LOGIN;
        is_settled &= host->state > HOST_CONNECTING;
    }
    FOR_EACH (host, hosts) {
        if (host->state == HOST_WAITING && loop_awake() >= host->since && logins++ < MOST_LOGINS)
            connect_host(host);
        if (host->state != HOST_GREETED || !(request.of_a_login || is_settled))
            continue;
        AUTO_TEXT struct text frames =
            request_write((size_t)(host - hosts.items), field_bool(host->told, "is_here"));
        conn_write(host->helper.link, frames.data, frames.length);
        host->state = HOST_RUNNING;
    }
}

/* Receiving */

static void take_hello(struct host *host)
{
    host->state = HOST_GREETED;
    kill_pipe_release(&host->helper.child.kill_pipe); /* the helper must now outlive this process */
    if (field_bool(host->told, "is_here"))
        request.is_node = true;
    else if (!request.of_a_login)
        request.of_a_login = json_incref(json_object_get(host->told, "variables"));
    const char *version = field_text(host->told, "version");
    if (same_text(version, GPULAUNCH_VERSION))
        return;
    host->problem = xformat("it has another release of gpulaunch, %.20s\ninstall " GPULAUNCH_VERSION
                            " there, as on this machine",
                            version);
    host->state = HOST_EXITED;
}

/* All hosts have the same verdicts. The last one is left out, since it comes from the results. */
static void take_message(struct host *host, enum style style, const char *text)
{
    if (style == STYLE_BAD && !has_begun)
        set_text(&host->problem, text);
    else if (style != STYLE_WARNING && json_object_get(host->told, "end"))
        return;
    else if (style != STYLE_GOOD && style != STYLE_BAD)
        notes_add(&hosts.messages, host->name, style, text);
    else if (host == hosts_leader())
        say_as(VERBOSITY_QUIET, style, text);
}

static void take_news(struct host *host, const char *text)
{
    json_auto_t *news = json_loads(text, 0, NULL);
    json_object_update(host->told, news);
    json_int_t style = field_int(news, "style");
    json_int_t gpus = field_int(news, "gpus");
    if (style >= 0 && style <= STYLE_BAD)
        take_message(host, (enum style)style, field_text(news, "say"));
    else if (*field_text(news, "problem"))
        set_text(&host->problem, field_text(news, "problem"));
    else if (gpus > 0 && gpus < MIN(host->slots, field_int(news, "ranks")))
        host->problem = xformat("it has too few GPUs: %lld for slots=%d\nlower its slots in the "
                                "hostfile",
                                gpus, host->slots);
    else if (hosts.on_news)
        hosts.on_news(host, news);
}

static void take_frame(struct host *host, enum frame_kind kind, const struct text *body)
{
    int fd = kind == FRAME_STDOUT ? STDOUT_FILENO : STDERR_FILENO;
    if (kind == FRAME_NEWS || kind == FRAME_HELLO)
        take_news(host, body->data);
    else if (kind == FRAME_STDOUT && (!request.job_id || request.config->dry_run))
        text_add(&host->printed, body->data, body->length);
    else if (kind == FRAME_STDOUT || kind == FRAME_STDERR)
        writer_write(fd, &host->sources[fd - 1], body->data, body->length, WRITE_ONLY_COPY_NOW);
    if (kind == FRAME_HELLO)
        take_hello(host);
    if (kind == FRAME_EXIT) {
        host->exit_code = (unsigned char)*body->data;
        host->state = HOST_EXITED;
    }
    if (host->state == HOST_EXITED)
        send_frame(host, FRAME_DONE, "");
}

static void note_end_of_ssh(struct host *host)
{
    const char *output = text_get(&host->helper.output);
    bool has_greeted = host->state > HOST_CONNECTING;
    if (!has_greeted && host->tries < MOST_TRIES && ssh_was_turned_away(output)) {
        helper_close(&host->helper);
        host->state = HOST_WAITING;
        host->since = loop_awake() + (0.1 * host->tries * host->tries);
        return;
    }
    AUTO_FREE char *why = has_greeted
                              ? copy_until(last_lines(output, 1), "\r\n")
                              : ssh_explain(output, status_exit_code(host->helper.child.status));
    close_host(host, text_or(why, "the connection has ended"));
}

/* What a login script leaves in the background can keep ssh open after the host's exit. */
static void judge_silence(struct host *host)
{
    int limit = has_begun ? SECONDS_OF_SILENCE : SECONDS_TO_ANSWER;
    if (host->state == HOST_EXITED || supervisor_stop_requests()->ctrl_cs > 1)
        limit = SECONDS_IN_A_HURRY;
    bool was_silent = host->is_silent;
    host->is_silent = loop_awake() > host->since + limit;
    if (host->is_silent && !has_begun)
        close_host(host, "it does not answer\nmake ssh HOST true return without a question");
    else if (host->is_silent && is_ending)
        close_host(host, "it does not answer");
    else if (host->is_silent && !was_silent)
        say_warning("the connection to %s has been silent for %d s; the job does not depend on it",
                    host->name, limit);
}

static void serve(struct host *host, bool console_is_full)
{
    struct helper *helper = &host->helper;
    struct conn *link = helper->link;
    while (!helper->child.running && (conn_read(link) || conn_read(helper->printed)))
        ;
    if (helper->heard_at > 0 || console_is_full)
        host->since = loop_awake();
    helper->heard_at = 0;
    for (struct frame frame = {0}; frame_take(&link->channel.unread, &frame);)
        take_frame(host, frame.kind, &frame.body);
    loop_watch_for(link->watch, !link->ended && !console_is_full, link->unsent.length > 0);
    if (helper->child.running)
        judge_silence(host);
    else
        note_end_of_ssh(host);
}

/* Stopping */

static void signal_hosts(int signal)
{
    FOR_EACH (host, hosts)
        send_frame(host, FRAME_SIGNAL, (char[]){(char)signal, '\0'});
}

/* From now on a host that stays silent is given up. */
static void begin_end(void)
{
    if (is_ending)
        return;
    is_ending = true;
    FOR_EACH (host, hosts) {
        if (host->state < HOST_RUNNING)
            close_host(host, "");
        host->since = loop_awake();
    }
}

/* One Ctrl-C may come as two signals, which the hosts could take for two. */
static void forward_stop(const struct stop_requests *stop)
{
    static int forwarded;
    int latest = stop->latest == SIGINT ? -MAX(stop->ctrl_cs, 1) : stop->count;
    if (latest == forwarded)
        return;
    forwarded = latest;
    signal_hosts(stop->latest);
    begin_end();
}

static void on_pause(void)
{
    if (loop_is_paused())
        say_warning("Ctrl-Z does not pause a job on --hosts; it goes on, and fg returns to it");
}

bool hosts_step(void)
{
    static double ping_at;
    const struct stop_requests *stop = supervisor_stop_requests();
    forward_stop(stop);
    advance_logins();
    bool pings = loop_awake() >= ping_at;
    if (pings)
        ping_at = loop_awake() + 1;
    bool any_open = false;
    FOR_EACH (host, hosts) {
        if (pings)
            send_frame(host, FRAME_PING, "");
        any_open |= host->state != HOST_CLOSED;
    }
    if (any_open)
        supervisor_wait(INFINITY);
    /* After a stop signal, supervisor_flush_output decides how long the console may take. */
    bool console_is_full =
        !stop->first && !writer_flush(0) && writer_backlog().only_copy > MOST_QUEUED;
    FOR_EACH (host, hosts) {
        if (host->helper.link)
            serve(host, console_is_full);
        if (has_begun && host->state >= HOST_EXITED && !host->is_lost)
            begin_end();
    }
    if (has_begun)
        notes_print(&hosts.messages, hosts.count, !any_open);
    return any_open;
}

/* Starting */

/* Once all hosts are there, each gets what node 0 has offered. */
static bool pass_stage(int stage, struct cause *cause)
{
    static struct notes problems;
    size_t count = 0;
    FOR_EACH (host, hosts) {
        for (; host->state != HOST_CLOSED && field_int(host->told, "stage") < stage; hosts_step())
            say_progress("waiting for %s", host->name);
    }
    FOR_EACH (host, hosts) {
        if (host->state >= HOST_EXITED && !host->problem &&
            (host->exit_code || !request.config->dry_run))
            host->problem = xformat("its launcher has exited with code %d", host->exit_code);
        if (host->problem)
            notes_add(&problems, host->name, STYLE_BAD, host->problem);
        count += host->problem != NULL;
    }
    struct error stopped;
    if (supervisor_check_stop(&stopped) < 0) {
        cause_set(cause, CAUSE_INTERRUPTED, stopped.exit_code, "%s", stopped.text);
        return false;
    }
    if (count) {
        AUTO_FREE char *rows = notes_table(&problems);
        signal_hosts(SIGTERM);
        cause_set(cause, CAUSE_CHECK, EXIT_SETUP,
                  "%zu of %zu host%s cannot take part, so nothing was started%s", count,
                  hosts.count, plural(hosts.count), rows);
    }
    if (count || request.config->dry_run)
        return !count;
    AUTO_FREE char *line = encode_line(json_object_get(hosts.items->told, "offer"));
    FOR_EACH (host, hosts)
        send_frame(host, FRAME_PROCEED, line);
    return true;
}

bool hosts_start(struct cause *cause)
{
    FOR_EACH (listed, request.config->hosts)
        *APPEND(hosts.items, hosts.count) =
            (struct host){listed->name, listed->slots, .told = json_object(),
                          .sources = {{.prefix = ""}, {.prefix = ""}}};
    supervisor_signal_ranks = signal_hosts;
    supervisor_on_pause = on_pause;
    if (!pass_stage(1, cause) || !pass_stage(2, cause)) {
        while (hosts_step())
            ;
        return false;
    }
    has_begun = true;
    request_say_kept_back();
    notes_print(&hosts.messages, hosts.count, true);
    return true;
}
