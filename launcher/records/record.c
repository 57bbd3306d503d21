#include "launcher/records/record.h"

#include "base/host.h"
#include "base/secret.h"

#define SCHEMA 1
#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

/* Limits on the size of a record, which a crash loop would otherwise fill. */
#define MOST_ATTEMPTS 100 /* the first and the last ones stay */
#define WHOLE_CAUSES 5    /* of the last attempts, besides that of the first */
#define LONGEST_LINE 300  /* that is kept of any other attempt's cause */
#define LONGEST_BRIEF 1000
#define MOST_CUT_OFF 64

const char *const job_state_names[] = {
    [JOB_QUEUED] = "queued",       [JOB_STARTING] = "starting", [JOB_RUNNING] = "running",
    [JOB_SUCCEEDED] = "succeeded", [JOB_FAILED] = "failed",     [JOB_STOPPED] = "stopped",
    [JOB_LOST] = "lost",           [JOB_UNKNOWN] = "unknown",   NULL};

/* clang-format off */
#define TIME(key, use) [use] = {FIELD_AT(key, times, spent[use]), FIELD_IS_ROUNDED, .decimals = 3}
const struct field time_fields[TIME_USE_COUNT + 1] = {
    TIME("total", TIME_TOTAL), TIME("queued", TIME_QUEUED), TIME("checking", TIME_CHECKING),
    TIME("starting", TIME_STARTING), TIME("training", TIME_TRAINING), TIME("stalled", TIME_STALLED),
    TIME("restarting", TIME_RESTARTING)};

static const struct field process_fields[] = {
    FIELD(cut_process, pid), FIELD_AS(cut_process, command, FIELD_OR_EMPTY), {0}};
static const struct field cut_off_fields[] = {
    FIELD_LIST("", cut_off, items, count, process_fields), {0}};
static const struct field attempt_fields[] = {
    FIELD(past_attempt, attempt), FIELD_ROUNDED(past_attempt, started, 3),
    FIELD_ROUNDED(past_attempt, ended, 3), FIELD_POINTER(past_attempt, cause, cause_fields), {0}};
static const struct field speed_items[] = {{"", .type = FIELD_IS_ROUNDED, .decimals = 12}, {0}};
static const struct field plot_fields[] = {
    FIELD(plot, interval), FIELD_LIST("steps_per_second", plot, speeds, count, speed_items), {0}};
static const struct field training_fields[] = {
    FIELD(training, steps), FIELD_ROUNDED(training, steps_per_second, 12),
    FIELD_AS(training, bottleneck, FIELD_KEPT_JSON), FIELD_ROUNDED(training, stalled_for, 0),
    FIELD_POINTER(training, plot, plot_fields), FIELD(training, not_measured), {0}};

#define PLAIN(member) FIELD(record, member)
#define TEXT(member) FIELD_AS(record, member, FIELD_OR_EMPTY)
#define MOMENT(member) FIELD_AS(record, member, FIELD_UNIX_TIME)

/* Every form of the view has these. */
static const struct field common_fields[] = {
    PLAIN(exit_code), PLAIN(attempts), TEXT(id), TEXT(name),
    FIELD_ENUM(record, state, job_state_names), TEXT(waits_for), PLAIN(command), TEXT(folder),
    TEXT(host), PLAIN(hosts), FIELD_STRUCT("gpus", record, gpus, number_fields), MOMENT(created),
    MOMENT(started), MOMENT(ended), {0}};
static const struct field listed_fields[] = {
    FIELDS_OF(common_fields), PLAIN(output), TEXT(log_folder),
    FIELD_STRUCT("cut_off", record, cut_off, cut_off_fields),
    FIELD_ROUNDED(record, steps_per_second, 9), {0}};
static const struct field stored_fields[] = {
    FIELDS_OF(listed_fields), TEXT(python), TEXT(place), TEXT(launched_by), TEXT(gpus_from),
    TEXT(repeats), TEXT(part_of), PLAIN(host_logs), PLAIN(gpu_uuids), PLAIN(options),
    PLAIN(variables), MOMENT(stalled_since),
    PLAIN(redirected), PLAIN(survivors), PLAIN(local_ranks), PLAIN(nodes), {0}};

const struct field answer_fields[] = {
    FIELD_POINTER(record, performance, training_fields),
    FIELD_POINTER(record, usage, job_usage_fields), FIELD_STRUCT("time", record, time, time_fields),
    {0}};
const struct field followed_fields[] = {
    TEXT(waits_for), PLAIN(attempts), MOMENT(stalled_since),
    FIELD_LIST("history", record, history, history_count, attempt_fields),
    FIELDS_OF(answer_fields), {0}};
static const struct field measured_fields[] = {
    FIELD_POINTER(record, cause, cause_fields),
    FIELD_LIST("history", record, history, history_count, attempt_fields),
    FIELD_AS(record, bad_nodes, FIELD_KEPT_JSON), FIELD_ROUNDED(record, measured_at, 3),
    FIELDS_OF(answer_fields), {0}};
static const struct field shown_fields[] = {
    FIELDS_OF(common_fields), TEXT(python), FIELDS_OF(measured_fields), {0}};
/* clang-format on */

/* JSON holds only UTF-8, so a text that had to be repaired also has its bytes in hexadecimal.
 * Different texts can be repaired to the same one, so only "bytes_at" is exact. It has them by
 * their place, such as "command/1". */
static void store_bytes(json_t *object, const char *place, char **text)
{
    const char *bytes = or_empty(*text);
    json_auto_t *encoded = encode_text(bytes);
    const char *repaired = json_string_value(encoded);
    if (!strstr(repaired, REPLACEMENT_CHARACTER))
        return;
    AUTO_TEXT struct text hex = {0};
    for (; *bytes; bytes++)
        text_printf(&hex, "%02x", (unsigned char)*bytes);
    if (!json_object_get(object, "bytes"))
        fields_add(object, json_pack("{s{} s{}}", "bytes", "bytes_at"));
    json_object_set_new(json_object_get(object, "bytes"), repaired, json_string(hex.data));
    json_object_set_new(json_object_get(object, "bytes_at"), place, json_string(hex.data));
}

static void restore_bytes(json_t *object, const char *place, char **text)
{
    const char *hex = text_or(field_text(json_object_get(object, "bytes_at"), place),
                              field_text(json_object_get(object, "bytes"), *text));
    AUTO_TEXT struct text bytes = {0};
    for (; hex[0] && hex[1]; hex += 2)
        text_printf(&bytes, "%c", (int)strtol((char[]){hex[0], hex[1], 0}, NULL, 16));
    set_text(text, text_or(bytes.data, *text));
}

/* NOLINTNEXTLINE(misc-no-recursion): the tables bound the depth */
static void visit_texts(const struct record *record, const struct field *field, json_t *object,
                        void (*visit)(json_t *object, const char *place, char **text))
{
    for (; field->name; field++) {
        void *member = (char *)record + field->offset;
        const struct strv *list = member;
        if (!*field->name)
            visit_texts(record, field->fields, object, visit);
        if (field->type == FIELD_OR_EMPTY)
            visit(object, field->name, member);
        for (size_t i = 0; field->type == FIELD_STRV && i < list->count; i++)
            visit(object, make_label("%s/%zu", field->name, i).text, &list->items[i]);
    }
}

/* The short form of the cause, which a list of records has. */
static json_t *add_brief_cause(json_t *object, const struct cause *cause)
{
    json_t *brief = json_null();
    if (cause) {
        AUTO_FREE char *start = xstrndup(cause->message, LONGEST_BRIEF);
        brief = json_pack("{ss so so}", "kind", cause_name(cause->kind), "rank",
                          encode_known(cause->rank), "message", encode_text(start));
    }
    json_object_set_new(object, "cause", brief);
    return brief;
}

json_t *record_to_json(const struct record *record)
{
    /* A search parses a record only as far as its state or its name, so those come first. */
    json_t *object = json_pack("{si sn sn}", "schema", SCHEMA, "state", "name");
    fields_add(object, fields_write(record, stored_fields));
    json_t *brief = add_brief_cause(object, record->cause);
    if (record->cause)
        json_object_set_new(brief, "summary", encode_text(record->cause->summary));
    if (!record->survivors)
        json_object_del(object, "survivors");
    if (!record->cut_off.count)
        json_object_del(object, "cut_off");
    visit_texts(record, stored_fields, object, store_bytes);
    /* It must be last: a list of records, also in earlier releases, reads no further. */
    json_object_set_new(object, "measured", fields_write(record, measured_fields));
    return object;
}

json_t *record_to_shown(const struct record *record)
{
    json_t *object = json_pack("{si}", "schema", SCHEMA);
    fields_add(object, fields_write(record, shown_fields));
    /* A summary serves only our own screens. */
    json_object_del(json_object_get(object, "cause"), "summary");
    const json_t *history = json_object_get(object, "history");
    for (size_t i = 0; i < record->history_count; i++)
        json_object_del(json_object_get(json_array_get(history, i), "cause"), "summary");
    return object;
}

static json_t *whole_seconds(double moment)
{
    return moment > 0 ? json_integer((json_int_t)moment) : json_null();
}

json_t *record_to_listed(const struct record *record)
{
    json_t *object = fields_write(record, listed_fields);
    add_brief_cause(object, record->cause);
    fields_add(object,
               json_pack("{so so so so}", "created", whole_seconds(record->created), "started",
                         whole_seconds(record->started), "ended", whole_seconds(record->ended),
                         "last_seen", whole_seconds(record->last_seen)));
    if (!record->cut_off.count)
        json_object_set_new(object, "cut_off", json_null());
    return object;
}

/* The records of earlier releases have no summary. Nothing else may read our own messages. */
static void infer_summary(struct cause *cause)
{
    static const char *const openings[] = {" failed first: ", "it ", " ranks ", "raised "};
    if (!cause || cause->summary)
        return;
    AUTO_FREE char *line = copy_until(cause->message, "\n");
    const char *rest = strstr(line, openings[0]);
    if (starts_with(line, "all "))
        rest = strstr(line, " ranks raised ");
    FOR_ARRAY (opening, openings, COUNT_OF(openings))
        if (starts_with(rest, *opening))
            rest += strlen(*opening);
    cause->summary = xstrdup(rest ? rest : line);
}

/* Fills in what the records of earlier releases lack. The first of them hid no secrets. */
static void complete_old_record(struct record *record)
{
    AUTO_STRV struct strv command = record->command;
    record->command = secret_hide_in_words(command.items);
    infer_summary(record->cause);
    FOR_ARRAY (past, record->history, record->history_count)
        infer_summary(past->cause);
    if (!record->bad_nodes)
        record->bad_nodes = json_array();
    if (record->measured_at < 0 && record->ended > 0) {
        record->measured_at = record->ended;
        record->time.spent[TIME_TOTAL] = record->ended - record->created;
    }
}

bool record_from_json(struct record *record, json_t *object)
{
    json_t *measured = json_incref(json_object_get(object, "measured"));
    /* Earlier releases did not hide all secrets. */
    secret_hide_in_json(measured);
    secret_hide_in_json(json_object_get(object, "cause"));
    fields_add(object, measured); /* the whole cause, if it is there, replaces the brief one */
    *record = (struct record){.state = JOB_UNKNOWN};
    fields_read(record, stored_fields, object);
    fields_read(record, measured_fields, object);
    if (json_object_get(object, "bytes"))
        visit_texts(record, stored_fields, object, restore_bytes);
    FOR_EACH (gpu, record->gpus)
        *gpu &= 0xffff; /* the file may be damaged */
    complete_old_record(record);
    return field_int(object, "schema") == SCHEMA && *field_text(object, "state");
}

json_t *record_parse_start(const char *text, const char *last)
{
    json_auto_t *object = json_object();
    char key[64] = "";
    for (json_error_t parsed; !same_text(key, last); text += parsed.position) {
        int length = 0;
        if (sscanf(text, " %*1[{,] \"%63[^\"]\" :%n", key, &length) < 1 || !length)
            return text[strspn(text, " \t\r\n")] == '}' ? json_incref(object) : NULL;
        if (same_text(key, "measured"))
            break;
        text += length;
        json_t *value = json_loads(text, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &parsed);
        if (json_object_set_new(object, key, value) < 0)
            return NULL;
    }
    return json_incref(object);
}

static void keep_first_line(char *text, size_t most)
{
    text[MIN(most, strcspn(text, "\n"))] = '\0';
}

/* NULL for a success. Secrets are hidden before anything is cut, which could leave a part. */
static struct cause *copy_cause(const struct cause *cause)
{
    if (!cause->kind)
        return NULL;
    struct cause *copy = xcalloc(1, sizeof *copy);
    *copy = *cause;
    copy->host = xstrdup(text_or(cause->host, host_name()));
    copy->message = secret_hide(cause->message);
    copy->summary = secret_hide(text_or(cause->summary, cause->message));
    keep_first_line(copy->summary, LONGEST_BRIEF);
    copy->exception = json_deep_copy(cause->exception);
    secret_hide_in_json(copy->exception);
    return copy;
}

void record_set_cause(struct record *record, const struct cause *cause)
{
    if (record->cause)
        cause_free(record->cause);
    free(record->cause);
    record->cause = copy_cause(cause);
}

void record_begin_attempt(struct record *record, int number)
{
    *APPEND(record->history, record->history_count) =
        (struct past_attempt){number, clock_read(CLOCK_REALTIME), .ended = -1};
}

void record_end_attempt(struct record *record, const struct cause *cause)
{
    struct past_attempt *history = record->history;
    size_t count = record->history_count;
    history[count - 1].ended = clock_read(CLOCK_REALTIME);
    history[count - 1].cause = copy_cause(cause);
    if (count <= WHOLE_CAUSES + 1)
        return;
    struct cause *older = history[count - WHOLE_CAUSES - 1].cause;
    if (older) {
        keep_first_line(older->message, LONGEST_LINE);
        keep_first_line(older->summary, LONGEST_LINE);
        json_decrefp(&older->exception);
    }
    if (count > MOST_ATTEMPTS) {
        fields_free(&history[1], attempt_fields);
        memmove(&history[1], &history[2], (count - 2) * sizeof *history);
        record->history_count--;
    }
}

void cut_off_add(struct cut_off *cut_off, const struct proc *proc)
{
    FOR_EACH (process, *cut_off)
        if (process->pid == proc->pid)
            return;
    if (cut_off->count < MOST_CUT_OFF)
        *APPEND(cut_off->items, cut_off->count) =
            (struct cut_process){proc->pid, proc_command(proc)};
}

void cut_off_add_json(struct cut_off *cut_off, const json_t *array)
{
    for (size_t i = 0; i < json_array_size(array) && cut_off->count < MOST_CUT_OFF; i++)
        fields_read(APPEND(cut_off->items, cut_off->count), process_fields,
                    json_array_get(array, i));
}

json_t *cut_off_to_json(const struct cut_off *cut_off)
{
    return fields_write(cut_off, cut_off_fields);
}

bool record_is_live(const struct record *record)
{
    return record->state <= JOB_RUNNING;
}

bool record_is_out_of_reach(const struct record *record)
{
    return record->state == JOB_UNKNOWN && record->cause;
}

char *record_describe(const struct record *record)
{
    if (has_text(record->name))
        return xformat("job %s (%s)", record->id, record->name);
    return xformat("job %s", record->id);
}

struct label show_speed(double steps_per_second)
{
    return make_label(steps_per_second >= 9.95 ? "%.0f" : "%.2g", fmin(steps_per_second, 1e9));
}

void record_free(struct record *record)
{
    fields_free(record, stored_fields);
    fields_free(record, measured_fields);
}
