#include "launcher/cmd/show_screen.h"

#include "health/performance/samples.h"
#include "launcher/cmd/show_usage.h"
#include "launcher/console/table.h"
#include "launcher/records/show.h"

#define SCREEN_LINES 23
#define LEAST_WIDTH 40
#define LABEL 11 /* columns */
#define PLOT_ROWS 3
#define LEAST_TABLE 3 /* lines */
#define LEAST_ATTEMPTS 2
#define STALE_AFTER 5

struct screen {
    struct text text;
    size_t width;
};

/* Breaks at spaces into at most `lines`, and cuts the last. `label` may be NULL. */
static void add_lines(struct screen *screen, const char *label, const char *raw, int lines)
{
    AUTO_FREE char *line = line_make(raw);
    int indent = label ? LABEL : 0;
    size_t room = screen->width - (size_t)indent;
    for (const char *rest = line; lines-- > 0 && *rest; label = NULL) {
        size_t length = line_fit(rest, room);
        const char *space = rest[length] ? memrchr(rest, ' ', length + 1) : NULL;
        length = space && space > rest + (length / 2) ? (size_t)(space - rest) : length;
        AUTO_FREE char *part = lines ? xstrndup(rest, length) : line_cut(rest, room, true);
        text_printf(&screen->text, "%-*.*s%s\n", indent, LABEL - 1, label ? label : "", part);
        rest += length + strspn(rest + length, " ");
    }
}

static void add_path(struct screen *screen, const char *label, const char *path)
{
    AUTO_FREE char *line = line_make(path);
    AUTO_FREE char *end = line_cut(line, screen->width - LABEL, false);
    add_lines(screen, label, end, 1);
}

static size_t count_lines(const struct screen *screen)
{
    size_t count = 0;
    for (const char *c = text_get(&screen->text); *c; c++)
        count += *c == '\n';
    return count;
}

static bool has_ended(const json_t *job)
{
    return field_number(job, "ended") > 0;
}

/* A job that is lost has no end, and is not live either. */
static bool is_live(const json_t *job)
{
    for (int state = 0; state < JOB_STATE_COUNT; state++)
        if (strcmp(field_text(job, "state"), job_states[state].name) == 0)
            return job_states[state].live;
    return false;
}

/* Whether it has made a step, a batch or a collective; only then is its garbage collection timed.
 */
static bool is_seen_to_train(const json_t *job)
{
    const json_t *performance = json_object_get(job, "performance");
    AUTO_STRV struct strv names = decode_texts(json_object_get(performance, "not_measured"));
    return field_int(performance, "steps") > 0 ||
           (json_is_object(performance) && !strv_has(&names, "gc"));
}

static void add_title(struct screen *screen, const json_t *job, double now)
{
    AUTO_TEXT struct text title = {0};
    AUTO_FREE char *name = line_make(field_text(job, "name"));
    AUTO_FREE char *short_name = line_cut(name, screen->width / 4, true);
    double age = now - field_number(job, "measured_at");
    text_printf(&title, *name ? "%s (%s)" : "%s%s", field_text(job, "id"), short_name);
    text_printf(&title, ": %s", field_text(job, "state"));
    if (has_ended(job))
        text_printf(&title, " %s ago", show_span(now - field_number(job, "ended")).text);
    if (field_int(job, "exit_code") > 0)
        text_printf(&title, ", exit code %lld", field_int(job, "exit_code"));
    if (*field_text(job, "waits_for"))
        text_printf(&title, ", waits for %s", field_text(job, "waits_for"));
    if (!has_ended(job) && age > STALE_AFTER)
        text_printf(&title, "; as recorded %s ago", show_span(age).text);
    add_lines(screen, "Job", title.data, 2);
}

static void add_head(struct screen *screen, const json_t *job, double now)
{
    add_title(screen, job, now);
    AUTO_STRV struct strv words = decode_texts(json_object_get(job, "command"));
    AUTO_FREE char *command = strv_command(&words);
    add_lines(screen, "Command", command, 2);
    add_path(screen, "Folder", field_text(job, "folder"));
    add_path(screen, "Python", field_text(job, "python"));
    const json_t *gpus = json_object_get(job, "gpus");
    AUTO_FREE int *numbers = xcalloc(json_array_size(gpus), sizeof *numbers);
    for (size_t i = 0; i < json_array_size(gpus); i++)
        numbers[i] = (int)json_integer_value(json_array_get(gpus, i));
    AUTO_TEXT struct text place = {0};
    text_add_numbers(&place, numbers, json_array_size(gpus));
    text_printf(&place, "%s on %s", place.length ? "" : "none", field_text(job, "host"));
    json_int_t nodes = field_int(json_object_get(job, "usage"), "nodes");
    if (nodes > 1)
        text_printf(&place, ", which is one of %lld nodes", nodes);
    add_lines(screen, "GPUs", place.data, 1);
}

static char *describe_cause(const json_t *cause)
{
    AUTO_FREE char *error = show_error(field_text(cause, "message"));
    json_int_t rank = field_int(cause, "rank");
    return rank >= 0 ? xformat("rank %lld: %s", rank, error) : xstrdup(error);
}

static void add_attempt(struct screen *screen, const json_t *job, const json_t *attempt,
                        bool is_last)
{
    const json_t *cause = json_object_get(attempt, "cause");
    double end = field_number(has_ended(attempt) ? attempt : job,
                              has_ended(attempt) ? "ended" : "measured_at");
    AUTO_FREE char *error = describe_cause(cause);
    const char *outcome = is_last && field_int(job, "exit_code") == 0
                              ? "succeeded"
                              : "ended with no failure of its own";
    outcome = has_ended(attempt) ? outcome : field_text(job, "state");
    json_int_t number = field_int(attempt, "attempt");
    AUTO_FREE char *label = xformat(number < 100 ? "Attempt %lld" : "Att. %lld", number);
    AUTO_FREE char *line = xformat("%s, %s", show_span(end - field_number(attempt, "started")).text,
                                   json_is_object(cause) ? error : outcome);
    add_lines(screen, label, line, 1);
}

static void add_attempts(struct screen *screen, const json_t *job, size_t lines)
{
    const json_t *history = json_object_get(job, "history");
    size_t count = json_array_size(history);
    size_t first = count <= lines ? 0 : count - (lines - 1);
    AUTO_FREE char *earlier = xformat("%.0f before these; see --json",
                                      field_number(job, "attempts") - (double)(count - first));
    if (first)
        add_lines(screen, "Attempts", earlier, 1);
    for (size_t i = first; i < count; i++)
        add_attempt(screen, job, json_array_get(history, i), i + 1 == count);
}

/* Why it ended, where no attempt says so: it failed a check, or its record has no attempts. */
static void add_other_cause(struct screen *screen, const json_t *job)
{
    const json_t *history = json_object_get(job, "history");
    const json_t *last = json_array_get(history, json_array_size(history) - 1);
    AUTO_FREE char *own = describe_cause(json_object_get(job, "cause"));
    AUTO_FREE char *last_one = describe_cause(json_object_get(last, "cause"));
    if (strcmp(own, last_one) != 0)
        add_lines(screen, "Cause", own, 2);
}

static void add_time(struct screen *screen, const json_t *job)
{
    const json_t *time = json_object_get(job, "time");
    AUTO_TEXT struct text parts = {0};
    bool trains = is_seen_to_train(job);
    for (int use = 0; use < TIME_USE_COUNT; use++) {
        double seconds = field_number(time, time_uses[use]);
        bool is_known = trains || (use != TIME_STARTING && use != TIME_TRAINING);
        if (!is_known)
            seconds =
                use == TIME_TRAINING ? seconds + field_number(time, time_uses[TIME_STARTING]) : 0;
        if (seconds >= 0.5)
            text_item(&parts, ", ", "%s %s", is_known ? time_uses[use] : "running",
                      show_span(seconds).text);
    }
    double end = field_number(job, has_ended(job) ? "ended" : "measured_at");
    double total = field_known(time, "total") >= 0 ? field_number(time, "total")
                                                   : end - field_number(job, "created");
    AUTO_FREE char *line =
        xformat("%s%s%s", show_span(total).text, parts.length ? ": " : "", text_get(&parts));
    add_lines(screen, "Time", line, 2);
}

/* Each row has two heights, "." and ":". */
static void add_plot(struct screen *screen, const json_t *plot)
{
    const json_t *speeds = json_object_get(plot, "steps_per_second");
    size_t count = json_array_size(speeds);
    size_t room = screen->width - LABEL - strlen(" 180 min");
    size_t stride = (count + room - 1) / room;
    double top = 0;
    for (size_t i = 0; i < count; i++)
        top = fmax(top, json_number_value(json_array_get(speeds, i)));
    for (int row = PLOT_ROWS - 1; row >= 0 && count > 1 && top > 0; row--) {
        AUTO_FREE char *scale = xformat("%s/s", show_speed(top).text);
        AUTO_TEXT struct text line = {0};
        text_printf(&line, "%*.*s |", LABEL - 2, LABEL - 2,
                    row == PLOT_ROWS - 1 ? scale
                    : row                ? ""
                                         : "0");
        for (size_t i = 0; i < count; i += stride) {
            double speed = json_number_value(json_array_get(speeds, i));
            double height = round(2 * PLOT_ROWS * (speed / top)) - (2 * row);
            text_printf(&line, "%c", height >= 2 ? ':' : height >= 1 ? '.' : row ? ' ' : '_');
        }
        if (!row)
            text_printf(&line, " %s",
                        show_span((double)count * field_number(plot, "interval")).text);
        while (line.data[line.length - 1] == ' ')
            line.length--;
        text_printf(&screen->text, "%.*s\n", (int)line.length, line.data);
    }
}

static void add_steps(struct screen *screen, const json_t *job)
{
    const json_t *performance = json_object_get(job, "performance");
    double speed = field_known(performance, "steps_per_second");
    AUTO_TEXT struct text line = {0};
    if (field_int(performance, "steps") < 0)
        return;
    text_printf(&line, "%lld", field_int(performance, "steps"));
    if (speed >= 0)
        text_printf(&line,
                    has_ended(job) ? ", %s a second on average"
                    : is_live(job) ? ", now %s a second"
                                   : ", last %s a second",
                    show_speed(speed).text);
    if (speed > 0 && speed < 1)
        text_printf(&line, " (%s each)", show_duration(fmin(1 / speed, 1e9)).text);
    add_lines(screen, "Steps", line.data, 1);
}

static char *describe_verdict(const json_t *job)
{
    const json_t *performance = json_object_get(job, "performance");
    const json_t *bottleneck = json_object_get(performance, "bottleneck");
    if (field_number(performance, "stalled_for") > 0 && is_live(job))
        return xformat(
            "It has made no progress for %s; gpulaunch stacks %s shows where its ranks are.",
            show_span(field_number(performance, "stalled_for")).text, field_text(job, "id"));
    if (json_is_object(bottleneck))
        return xformat("%s.", field_text(bottleneck, "message"));
    if (!is_seen_to_train(job))
        return xformat(
            "What holds it back is not known: it has made no step, batch or collective%s.",
            is_live(job) ? " yet" : "");
    size_t i;
    const json_t *rank;
    double data = -1;
    bool judged = false;
    json_array_foreach (json_object_get(json_object_get(job, "usage"), "ranks"), i, rank) {
        judged |= json_is_object(json_object_get(rank, "shares"));
        data = fmax(data, field_known(json_object_get(rank, "shares"), "data"));
    }
    if (!judged || field_number(json_object_get(job, "time"), "training") < SECONDS_TO_JUDGE)
        return xformat("What holds it back is judged only after %d s of training.",
                       SECONDS_TO_JUDGE);
    if (data < 0)
        return xstrdup("No bottleneck was found.");
    return xformat("No bottleneck was found: ranks wait for data %.0f %% of the time at most%s.",
                   100 * fmin(data, 1),
                   data >= 0.1 ? ", but only briefly, or while their GPUs are busy" : "");
}

static void add_not_measured(struct screen *screen, const json_t *job)
{
    static const char *const words[][2] = {{"steps", "steps (no torch optimizer was seen)"},
                                           {"data", "waiting for data (no DataLoader was seen)"},
                                           {"cpu", "waiting for a CPU"},
                                           {"throttle", "GPU throttling"}};
    const json_t *performance = json_object_get(job, "performance");
    AUTO_STRV struct strv names = decode_texts(json_object_get(performance, "not_measured"));
    bool has_gpus = json_array_size(json_object_get(job, "gpus")) > 0;
    /* The last two are read only once it trains. */
    bool trained = is_seen_to_train(job) &&
                   field_number(json_object_get(job, "time"), "training") >= SECONDS_TO_JUDGE;
    AUTO_TEXT struct text list = {0};
    for (size_t i = 0; i < (trained ? 3UL + has_gpus : 2); i++)
        if (strv_has(&names, words[i][0]))
            text_item(&list, ", ", "%s", words[i][1]);
    AUTO_FREE char *line = xformat("Not measured: %s.", text_get(&list));
    if (list.length)
        add_lines(screen, NULL, line, 2);
}

static void add_findings(struct screen *screen, const json_t *job)
{
    AUTO_FREE char *forecast = show_usage_forecast(json_object_get(job, "usage"), is_live(job));
    if (forecast)
        add_lines(screen, NULL, forecast, 2);
    if (json_is_object(json_object_get(job, "performance"))) {
        AUTO_FREE char *verdict = describe_verdict(job);
        add_lines(screen, NULL, verdict, 3);
        add_not_measured(screen, job);
    } else if (field_int(job, "attempts") < 0) {
        add_lines(
            screen, NULL,
            "Not measured: attempts, speed and usage, since an earlier release started this job.",
            2);
    } else if (field_int(job, "attempts") > 0) {
        AUTO_FREE char *line = xformat("Not measured%s: steps and what holds it back, since no "
                                       "rank with the hook has imported torch.",
                                       is_live(job) ? " yet" : "");
        add_lines(screen, NULL, line, 2);
    }
}

char *show_screen(const json_t *job, size_t width, double now)
{
    width = width < LEAST_WIDTH ? LEAST_WIDTH : width;
    struct screen screen = {.width = width};
    struct screen middle = {.width = width};
    struct screen findings = {.width = width};
    add_head(&screen, job, now);
    add_other_cause(&middle, job);
    add_time(&middle, job);
    add_steps(&middle, job);
    add_findings(&findings, job);

    /* The attempts and the table share the lines that are left. */
    const json_t *usage = json_object_get(job, "usage");
    double left = SCREEN_LINES -
                  (double)(count_lines(&screen) + count_lines(&middle) + count_lines(&findings));
    size_t before = count_lines(&middle);
    if (left >= PLOT_ROWS + LEAST_TABLE + LEAST_ATTEMPTS)
        add_plot(&middle, json_object_get(json_object_get(job, "performance"), "plot"));
    left -= (double)(count_lines(&middle) - before);
    double attempts = (double)json_array_size(json_object_get(job, "history"));
    double table = (double)show_usage_lines(usage);
    double spare = left - attempts - table;
    table = fmin(table, fmax(LEAST_TABLE, left - fmin(attempts, LEAST_ATTEMPTS)));
    add_attempts(&screen, job, (size_t)fmax(LEAST_ATTEMPTS, left - table));
    text_printf(&screen.text, "%s%s", text_get(&middle.text), table > 0 && spare >= 2 ? "\n" : "");
    show_usage_table(&screen.text, usage, width, (size_t)table);
    text_printf(&screen.text, "%s%s", findings.text.length && spare >= 1 ? "\n" : "",
                text_get(&findings.text));
    text_free(&middle.text);
    text_free(&findings.text);
    return text_take(&screen.text);
}
