/* A witness as it travels to the launcher that judges all nodes' ranks together. */
#include "health/ranks/rank_state.h"

#include <limits.h>
#include <string.h>

enum form { FLAG, NUMBER, MOMENT, JOB_TIME, DOCUMENT };

#define FIELD(name, form) {#name, offsetof(struct rank_state, name), form}
static const struct field {
    const char *name;
    size_t offset;
    enum form form;
} fields[] = {
    FIELD(rank, NUMBER),        FIELD(status, NUMBER),  FIELD(exit_code, NUMBER),
    FIELD(running, FLAG),       FIELD(stopped, FLAG),   FIELD(suspended, FLAG),
    FIELD(beating, FLAG),       FIELD(touched, FLAG),   FIELD(answered, FLAG),
    FIELD(provisional, FLAG),   FIELD(exiting, FLAG),   FIELD(ended_at, MOMENT),
    FIELD(failed_at, MOMENT),   FIELD(left_at, MOMENT), FIELD(heard_at, JOB_TIME),
    FIELD(moved_at, JOB_TIME),  FIELD(nccl, DOCUMENT),  FIELD(stack, DOCUMENT),
    FIELD(exception, DOCUMENT),
};

static json_t *write_field(const void *value, enum form form, double job_shift, double shift)
{
    if (form == FLAG)
        return *(const bool *)value ? json_true() : NULL;
    if (form == NUMBER)
        return json_integer(*(const int *)value);
    if (form == DOCUMENT)
        return json_incref(*(json_t *const *)value);
    double time = *(const double *)value;
    return time > 0 ? json_real(time + (form == MOMENT ? shift : job_shift)) : NULL;
}

json_t *rank_state_to_json(const struct rank_state *state, double job_shift, double shift)
{
    json_t *record = json_object();
    for (const struct field *field = fields; field < fields + COUNT_OF(fields); field++)
        json_object_set_new(
            record, field->name,
            write_field((const char *)state + field->offset, field->form, job_shift, shift));
    if (state->usage_error)
        json_object_set_new(record, "usage_error", encode_text(state->usage_error));
    if (state->output && state->status && !state->stopped)
        json_object_set_new(record, "output", encode_text(state->output));
    return record;
}

void rank_state_from_json(struct rank_state *state, const json_t *record)
{
    rank_state_init(state, 0);
    for (const struct field *field = fields; field < fields + COUNT_OF(fields); field++) {
        void *value = (char *)state + field->offset;
        if (field->form == FLAG)
            *(bool *)value = field_bool(record, field->name);
        else if (field->form == NUMBER)
            *(int *)value = (int)field_int(record, field->name);
        else if (field->form == DOCUMENT)
            *(json_t **)value = json_incref(json_object_get(record, field->name));
        else
            *(double *)value = field_number(record, field->name);
    }
    if (state->rank < 0 || state->rank == INT_MAX) /* reports count on from it */
        state->rank = 0;
    if (*field_text(record, "usage_error"))
        state->usage_error = xstrdup(field_text(record, "usage_error"));
    state->output = json_string_value(json_object_get(record, "output"));
}
