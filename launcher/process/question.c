#include "launcher/process/question.h"

#include "launcher/console/messages.h"
#include "launcher/process/supervisor.h"

#define SECONDS_TO_DIE 5

static void start(struct question *question)
{
    struct error err;
    if (helper_start(&question->helper, &question->spec, &err) < 0)
        question->problem = xstrdup(err.text);
}

void question_open(struct question *question, const struct helper_spec *spec, json_t *request)
{
    /* A question asked after a stop signal is part of the shutdown, so it must finish. */
    *question =
        (struct question){.name = spec->name, .stoppable = !supervisor_stop_requests()->first};
    question->env = strv_copy(spec->env);
    question->spec = *spec;
    question->spec.env = question->env.items;
    start(question);
    question_ask_more(question, request);
}

void question_ask_more(struct question *question, json_t *request)
{
    question->since = loop_now();
    question->asked_at = clock_now();
    json_decref(question->request);
    question->request = request;
    if (request && !question->problem)
        channel_send(question->helper.channel.fd, json_incref(request));
}

json_t *question_await(struct question *question, const char *field, double timeout,
                       struct error *err)
{
    struct helper *helper = &question->helper;
    AUTO_FREE char *stage = xstrdup("starting");
    for (double deadline = question->since + timeout;; supervisor_wait(deadline)) {
        if (question->problem) {
            error_set(err, EXIT_SETUP, "%s", question->problem);
            return NULL;
        }

        for (json_t *next; (next = helper_next(helper));) {
            json_auto_t *message = next;
            if (json_object_get(message, field)) {
                double seconds = helper->heard_at - question->asked_at;
                question->seconds += seconds;
                say_verbose("reading '%s' took %.3f s", field, seconds);
                return json_incref(json_object_get(message, field));
            }
            free_at(&stage);
            stage = xstrdup(field_text(message, "stage"));
        }
        if (question->stoppable && supervisor_check_stop(err) < 0)
            return NULL;
        if (helper_was_killed(helper) && question->restarts++ < HELPER_RESTARTS) {
            helper_close(helper);
            start(question);
            question_ask_more(question, json_incref(question->request));
            deadline = question->since + timeout;
        } else if (!helper->child.running) {
            AUTO_FREE char *how = helper_describe_end(helper);
            error_set(err, EXIT_SETUP, "failed while %s: the helper %s", stage, how);
            return NULL;
        }
        if (loop_now() >= deadline) {
            question->seconds += timeout;
            error_set(err, EXIT_SETUP, "hung while %s: no answer within %s", stage,
                      show_duration(timeout).text);
            return NULL;
        }
    }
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
    free_at(&question->problem);
    strv_free(&question->env);
    json_decref(question->request);
    question->name = NULL;
    supervisor_kill_children(SCOPE_TASK, SECONDS_TO_DIE);
}
