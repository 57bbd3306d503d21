/* A witness as it travels to the launcher that judges all nodes' ranks together. */
#include "health/ranks/rank_state.h"

#include <limits.h>
#include <string.h>

enum form { FLAG, NUMBER, MOMENT, JOB_TIME, DOCUMENT };

#define FIELD(name, form) {#name, offsetof(struct witness, name), form}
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

json_t *witness_to_json(const struct witness *witness, double job_shift, double shift)
{
    json_t *record = json_object();
    for (const struct field *field = fields; field < fields + COUNT_OF(fields); field++)
        json_object_set_new(
            record, field->name,
            write_field((const char *)witness + field->offset, field->form, job_shift, shift));
    if (witness->usage_error)
        json_object_set_new(record, "usage_error", json_text(witness->usage_error));
    if (witness->output && witness->status && !witness->stopped)
        json_object_set_new(record, "output", json_text(witness->output));
    return record;
}

void witness_from_json(struct witness *witness, const json_t *record)
{
    witness_init(witness, 0);
    for (const struct field *field = fields; field < fields + COUNT_OF(fields); field++) {
        void *value = (char *)witness + field->offset;
        if (field->form == FLAG)
            *(bool *)value = json_get_bool(record, field->name);
        else if (field->form == NUMBER)
            *(int *)value = (int)json_get_int(record, field->name);
        else if (field->form == DOCUMENT)
            *(json_t **)value = json_incref(json_object_get(record, field->name));
        else
            *(double *)value = json_get_number(record, field->name);
    }
    if (witness->rank < 0 || witness->rank == INT_MAX) /* reports count on from it */
        witness->rank = 0;
    if (*json_get_text(record, "usage_error"))
        witness->usage_error = xstrdup(json_get_text(record, "usage_error"));
    witness->output = json_string_value(json_object_get(record, "output"));
}
