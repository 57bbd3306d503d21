#include "launcher/process/helper.h"

#include "launcher/console/console.h"
#include "launcher/process/supervisor.h"

#include <sys/socket.h>

#define OUTPUT_KEPT ((size_t)8192)
#define MOST_LAST_READS 64 /* after its exit; a child of the helper may go on writing */
#define SECONDS_TO_DIE 5

/* The source is passed in a variable, to keep `ps` readable. The current folder is removed from
 * sys.path, because the user's own json.py or random.py would replace the standard one. */
#define BOOTSTRAP                                                                                  \
    "import os, sys; sys.path[:] = filter(None, sys.path); "                                       \
    "exec(os.environ.pop('GPULAUNCH_HELPER'))"

/* The messages stay in the channel until helper_next takes them. */
static void on_messages(struct conn *conn)
{
    if (!conn->ended)
        ((struct helper *)conn->context)->heard_at = clock_now();
}

static void on_output(struct conn *conn)
{
    struct text *output = &((struct helper *)conn->context)->output;
    text_add(output, text_get(&conn->channel.unread), conn->channel.unread.length);
    text_free(&conn->channel.unread);
    if (output->length > OUTPUT_KEPT)
        text_drop_front(output, output->length - OUTPUT_KEPT);
}

static const struct conn_kind link_kind = {sizeof(struct conn), .received = on_messages};
static const struct conn_kind output_kind = {sizeof(struct conn), .received = on_output};

int helper_start(struct helper *helper, const struct helper_spec *spec, struct error *err)
{
    int link[2] = {-1, -1};
    int output[2] = {-1, -1};
    *helper = (struct helper){0};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, link) == 0)
        helper->link = conn_open(link[0], &link_kind, helper);
    if (helper->link && pipe2(output, O_CLOEXEC) == 0)
        helper->printed = conn_open(output[0], &output_kind, helper);
    AUTO_CLOSE int their_link = link[1];
    AUTO_CLOSE int their_output = output[1];
    if (!helper->printed)
        return FAIL(err, EXIT_SETUP, "cannot start the %s helper: %s; see ulimit -n", spec->name,
                    strerror(errno));

    AUTO_STRV struct strv env = strv_copy(spec->env);
    AUTO_STRV struct strv argv = {0};
    env_unset(&env, "GPULAUNCH_HOOK"); /* we may run inside a job, but a helper is not its rank */
    strv_add(&argv, text_or(spec->python, "gpulaunch"));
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
        .fds = {SPAWN_NULL, their_output, their_output, their_link, spec->socket},
    };
    return children_spawn_helper(&spawn, spec->scope, &helper->child, err);
}

void helper_send(struct helper *helper, json_t *message)
{
    if (helper->link)
        conn_send(helper->link, message);
    else
        json_decref(message);
}

json_t *helper_next(struct helper *helper)
{
    if (!helper->printed)
        return NULL;
    /* We may see the exit before the last output. */
    for (int reads = 0; !helper->child.running && reads < MOST_LAST_READS; reads++) {
        bool more = conn_read(helper->link);
        if (!conn_read(helper->printed) && !more)
            break;
    }
    json_t *message = channel_next(&helper->link->channel);
    if (message)
        conn_read(helper->printed);
    return message;
}

bool helper_was_killed(const struct helper *helper)
{
    int status = helper->child.status;
    return !helper->child.running && WIFSIGNALED(status) &&
           is_one_of(signal_name(WTERMSIG(status)).text,
                     "SIGKILL SIGTERM SIGINT SIGHUP SIGUSR1 SIGUSR2");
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
    if (!helper->link)
        return;
    children_forget(&helper->child);
    conn_close(helper->link);
    conn_close(helper->printed);
    helper->link = helper->printed = NULL;
    text_free(&helper->output);
}

static void ask(struct question *question)
{
    helper_start(&question->helper, &question->spec, &question->problem);
    question->since = loop_now();
    question->asked_at = clock_now();
    if (question->request)
        helper_send(&question->helper, json_incref(question->request));
}

void question_open(struct question *question, const struct helper_spec *spec, json_t *request)
{
    /* A question asked after a stop signal is part of the shutdown, so it must finish. */
    *question = (struct question){.name = spec->name,
                                  .stoppable = !supervisor_stop_requests()->first,
                                  .spec = *spec,
                                  .env = strv_copy(spec->env),
                                  .request = request};
    question->spec.env = question->env.items;
    ask(question);
}

json_t *question_await(struct question *question, const char *field, double timeout,
                       struct error *err)
{
    struct helper *helper = &question->helper;
    AUTO_FREE char *stage = xstrdup("starting");
    while (!question->problem.exit_code) {
        for (json_t *next; (next = helper_next(helper));) {
            json_auto_t *message = next;
            if (json_object_get(message, field)) {
                double seconds = helper->heard_at - question->asked_at;
                question->seconds += seconds;
                say_verbose("reading '%s' took %.3f s", field, seconds);
                return json_incref(json_object_get(message, field));
            }
            set_text(&stage, field_text(message, "stage"));
        }
        if (question->stoppable && supervisor_check_stop(err) < 0)
            return NULL;
        if (helper_was_killed(helper) && question->restarts++ < HELPER_RESTARTS) {
            helper_close(helper);
            ask(question);
        } else if (!helper->child.running) {
            AUTO_FREE char *how = helper_describe_end(helper);
            error_set(err, EXIT_SETUP, "failed while %s: the helper %s", stage, how);
            return NULL;
        } else if (loop_now() >= question->since + timeout) {
            question->seconds += timeout;
            error_set(err, EXIT_SETUP, "hung while %s: no answer within %s", stage,
                      show_duration(timeout).text);
            return NULL;
        } else {
            supervisor_wait(question->since + timeout);
        }
    }
    *err = question->problem;
    return NULL;
}

json_t *question_finish(struct question *question, double timeout, struct error *err)
{
    json_t *answer = question_await(question, question->name, timeout, err);
    question_close(question);
    return answer;
}

void question_close(struct question *question)
{
    if (!question->name)
        return;
    helper_close(&question->helper);
    strv_free(&question->env);
    json_decref(question->request);
    question->name = NULL;
    supervisor_kill_children(SCOPE_TASK, SECONDS_TO_DIE);
}
