#include "launcher/cmd/show_screen.h"

#include "health/ranks/python_stack.h"
#include "launcher/console/table.h"

#define USUAL_LINES 24
#define MOST_LINES 200
#define PLOT_ROWS 3
#define LEAST_WIDTH 40
#define LABEL 11 /* columns */
#define HOST_COLUMNS 10
/* In seconds. */
#define STALE_AFTER 5      /* the age of what is shown is mentioned from then on */
#define LONGEST_IMPORT 300 /* memory that grows meanwhile is no leak */

static struct record job; /* a shallow copy, with defaults for what older records lack */
static struct {
    size_t width;
    size_t detail; /* the most lines for a list */
    struct text text;
} page;

#define ADD(label, lines, ...) lines_add(&page.text, label, page.width, lines, __VA_ARGS__)

static bool is_unmeasured(const char *name)
{
    return job.performance && strv_has(&job.performance->not_measured, name);
}

/* Whether a rank has made a step, a batch or a collective. Only from then on is "gc" measured. */
static bool has_trained(void)
{
    return job.performance && (job.performance->steps > 0 || !is_unmeasured("gc"));
}

static bool has_trained_enough(void)
{
    return has_trained() && job.time.spent[TIME_TRAINING] >= SECONDS_TO_JUDGE;
}

/* Then there is no speed to explain. */
static bool failed_early(void)
{
    return job.cause && job.performance && !has_trained_enough();
}

/* Paths are shown from the job's folder on. */
static void add_lines(const char *text, size_t most)
{
    AUTO_STRV struct strv lines = strv_split(text, "\n");
    size_t end = lines_count(&page.text) + most;
    FOR_EACH (line, lines) {
        const char *words = *line + strspn(*line, " ");
        ADD("  ", end - lines_count(&page.text), "%s",
            text_or(after_prefix(after_prefix(words, job.folder), "/"), words));
    }
}

static void add_failure(void)
{
    const struct cause *cause = job.cause;
    AUTO_TEXT struct text title = {0};
    static const char *const ends[] = {[JOB_STOPPED] = "Stopped", [JOB_UNKNOWN] = "Out of reach"};
    text_printf(&title, "%s after %s%s.", text_or(ends[job.state], "Failed"),
                show_span(job.time.spent[TIME_TOTAL]).text,
                failed_early() && job.performance->steps <= 0 ? ", before the first step" : "");
    /* The report begins with who has failed, and then has the error. */
    const char *error = strstr(cause->message, cause->summary);
    AUTO_TEXT struct text story = {0};
    AUTO_TEXT struct text frames = {0};
    if (cause->kind == CAUSE_EXCEPTION && cause->exception && error > cause->message) {
        AUTO_FREE char *who = xstrndup(cause->message, (size_t)(error - cause->message) - 1);
        *who = (char)toupper(*who);
        text_printf(&title, " %s",
                    same_text(who, "All 2 ranks raised") ? "Both ranks raised" : who);
        const char *text = field_text(cause->exception, "text");
        text_printf(&story, *text ? "%s: %s" : "%s", field_text(cause->exception, "type"), text);
        stack_describe(&frames, json_object_get(cause->exception, "frames"), 1);
    }
    text_printf(&page.text, "%s", terminal_style(STDOUT_FILENO, STYLE_BOLD));
    ADD("", 2, "%s", title.data);
    text_printf(&page.text, "%s", terminal_style(STDOUT_FILENO, STYLE_PLAIN));
    add_lines(text_or(story.data, cause->message), 3 * page.detail);
    add_lines(frames.data, 3);
}

static void add_path(const char *label, const char *path)
{
    AUTO_FREE char *end = line_cut(path, page.width - LABEL, false);
    ADD(label, 1, "%s", end);
}

static void add_job(void)
{
    double now = clock_read(CLOCK_REALTIME);
    AUTO_FREE char *name = line_cut(job.name, page.width / 4, false);
    AUTO_TEXT struct text title = {0};
    if (*name)
        text_printf(&title, " (%s)", name);
    text_printf(&title, ": %s", job_state_names[job.state]);
    if (job.ended > 0)
        text_printf(&title, " %s ago", show_span(now - job.ended).text);
    else if (now - job.measured_at > STALE_AFTER)
        text_printf(&title, " as of %s ago", show_span(now - job.measured_at).text);
    if (job.exit_code > 0)
        text_printf(&title, ", exit code %d", job.exit_code);
    if (*job.waits_for)
        text_printf(&title, ", waits for %s", job.waits_for);
    AUTO_FREE char *command = strv_command(&job.command);
    ADD("Job        ", 2, "%s%s", job.id, title.data);
    ADD("Command    ", MIN(page.detail, 3), "%s", command);
    add_path("Folder     ", job.folder);
    add_path("Python     ", job.python);

    AUTO_TEXT struct text place = {0};
    text_add_list(&place, NULL, &job.gpus);
    AUTO_FREE char *hosts = strv_join(&job.hosts, ", ");
    if (*hosts)
        ADD("Hosts      ", 2, "%s", hosts);
    else
        ADD("GPUs       ", 1,
            job.usage->nodes > 1 ? "%s on %s, which is one of %d nodes" : "%s on %s",
            text_or(place.data, "none"), job.host, job.usage->nodes);
}

static void add_attempts(void)
{
    size_t count = job.history_count;
    size_t shown = MIN(count, page.detail);
    if (shown < count)
        ADD("Attempts   ", 1, "%.0f before these; see --json", job.attempts - (double)shown);
    for (size_t i = count - shown; count > 1 && i < count; i++) {
        const struct past_attempt *attempt = &job.history[i];
        const struct cause *cause = attempt->cause;
        struct label who = {""};
        const char *outcome = job_state_names[job.state];
        if (cause && cause->rank >= 0)
            who = make_label("rank %d: ", cause->rank);
        if (cause)
            outcome = cause->summary;
        else if (attempt->ended > 0 && (i + 1 < count || job.exit_code))
            outcome = "ended with no failure of its own";
        double end = attempt->ended > 0 ? attempt->ended : job.measured_at;
        ADD(make_label("Attempt %-2d ", attempt->attempt).text, 1, "%s, %s%s",
            show_span(end - attempt->started).text, who.text, outcome);
    }
}

static void add_time(void)
{
    double *spent = job.time.spent;
    AUTO_TEXT struct text uses = {0};
    for (int use = TIME_QUEUED; use < TIME_USE_COUNT; use++) {
        bool is_running = use == TIME_TRAINING && !has_trained();
        if (spent[use] >= 0.5)
            text_item(&uses, ", ", "%s %s", is_running ? "running" : time_fields[use].name,
                      show_span(spent[use]).text);
    }
    ADD("Time       ", 2, uses.data ? "%s: %s" : "%s", show_span(spent[TIME_TOTAL]).text,
        uses.data);
}

static void add_steps(void)
{
    double speed = job.performance->steps_per_second;
    AUTO_TEXT struct text line = {0};
    if (speed >= 0)
        text_printf(&line, record_is_live(&job) ? ", now %s a second" : ", %s a second",
                    show_speed(speed).text);
    if (speed > 0 && speed < 1)
        text_printf(&line, " (%s each)", show_duration(fmin(1 / speed, 1e9)).text);
    ADD("Steps      ", 1, "%lld%s", (long long)job.performance->steps, text_get(&line));
}

/* Each row has two heights, "." and ":". */
static void add_plot(const struct plot *plot)
{
    size_t room = page.width - LABEL - strlen(" 180 min");
    size_t stride = (plot->count + room - 1) / room;
    double top = 0;
    FOR_ARRAY (speed, plot->speeds, plot->count)
        top = fmax(top, *speed);
    if (plot->count < 2 || top <= 0)
        return;
    struct label scale[PLOT_ROWS] = {{"0"},
                                     [PLOT_ROWS - 1] = make_label("%s/s", show_speed(top).text)};
    for (int row = PLOT_ROWS - 1; row >= 0; row--) {
        const char *marks = row ? " .:" : "_.:";
        text_printf(&page.text, "%*.*s |", LABEL - 2, LABEL - 2, scale[row].text);
        for (size_t i = 0; i < plot->count; i += stride) {
            double height = round(2 * PLOT_ROWS * (plot->speeds[i] / top)) - (2 * row);
            text_add(&page.text, &marks[(int)fmax(0, fmin(2, height))], 1);
        }
        if (row)
            text_printf(&page.text, "\n");
    }
    text_printf(&page.text, " %s\n", show_span((double)plot->count * plot->interval).text);
}

/* A sentence on host memory that grows towards its limit. */
static void add_forecast(void)
{
    const struct rank_row *first = NULL;
    AUTO_NUMBERS struct numbers ranks = {0};
    double growth = 0;
    FOR_ARRAY (rank, job.usage->ranks, job.usage->rank_count) {
        if (rank->memory_growth <= 0)
            continue;
        numbers_add(&ranks, rank->rank & 0xffffff);
        growth += (double)rank->memory_growth;
        if (!first || rank->memory_seconds_left < first->memory_seconds_left)
            first = rank;
    }
    if (!first || (!has_trained_enough() && job.time.spent[TIME_TOTAL] < LONGEST_IMPORT))
        return;
    AUTO_TEXT struct text who = {0};
    text_add_list(&who, "rank", &ranks);
    struct label left = {"towards"};
    if (first->memory_seconds_left >= 0 && record_is_live(&job))
        left =
            make_label("which leaves about %s until", show_span(first->memory_seconds_left).text);
    ADD("", 3, "The RAM of %s %s by %s a minute, %s the limit of %s.", who.data,
        record_is_live(&job) ? "grows" : "grew", show_size((uint64_t)fmin(60 * growth, 1e18)).text,
        left.text, show_size((uint64_t)first->memory_limit).text);
}

static const char *const cause_titles[] = {[COUNTER_DATA] = "waiting for data",
                                           [COUNTER_CPU] = "waiting for a CPU",
                                           [COUNTER_GC] = "garbage collection",
                                           [COUNTER_THROTTLE] = "GPU throttling",
                                           [CAUSE_STRAGGLER] = "waiting for a slow rank"};

static void add_verdict(void)
{
    const struct training *training = job.performance;
    double data = -1; /* the largest share of any rank */
    bool is_judged = false;
    FOR_ARRAY (rank, job.usage->ranks, job.usage->rank_count) {
        if (rank->shares) {
            is_judged = true;
            data = fmax(data, rank->shares->spent[COUNTER_DATA]);
        }
    }
    AUTO_TEXT struct text measured = {0};
    for (int cause = 0; cause <= CAUSE_STRAGGLER; cause++) {
        if (usage_measures(job.usage, cause))
            text_item(&measured, ", ", "%s", cause_titles[cause]);
        if (cause == COUNTER_DATA && data >= 0)
            text_printf(&measured, " (%.0f %% of the time at most%s)", 100 * fmin(data, 1),
                        data >= LEAST_SHARE ? ", but only briefly, or while GPUs are busy" : "");
    }
    if (training->stalled_for > 0 && record_is_live(&job))
        ADD("", 3, "It has made no progress for %s; gpulaunch stacks %s shows where its ranks are.",
            show_span(training->stalled_for).text, job.id);
    else if (training->bottleneck)
        ADD("", 4, "%s.", field_text(training->bottleneck, "message"));
    else if (!is_judged || !has_trained_enough())
        ADD("", 3,
            "What holds it back is not known: that takes %d s of steps, batches or collectives.",
            SECONDS_TO_JUDGE);
    else
        ADD("", 4,
            "No bottleneck was found in: %s. Slow kernels, a slow GPU and a slow network cannot be "
            "seen from the host.",
            text_get(&measured));
}

static void add_not_measured(void)
{
    AUTO_TEXT struct text list = {0};
    if (job.attempts < 0)
        text_printf(&list, "attempts, speed and usage, since an earlier release started this job");
    else if (job.attempts > 0 && !job.performance && !job.cause)
        text_printf(&list,
                    "steps and what holds it back, since no rank with the hook has imported torch");
    if (is_unmeasured("steps"))
        text_item(&list, ", ", "steps (no torch optimizer was seen)");
    if (is_unmeasured("data"))
        text_item(&list, ", ", "waiting for data (no DataLoader was seen)");
    if (has_trained_enough()) { /* the others are read only once it trains */
        if (is_unmeasured("cpu"))
            text_item(&list, ", ", "waiting for a CPU");
        if (is_unmeasured("throttle") && job.gpus.count)
            text_item(&list, ", ", "GPU throttling");
        if (is_unmeasured("straggler") && (job.usage->rank_count > 1 || job.usage->nodes > 1))
            text_item(&list, ", ",
                      "waiting for a slow rank (too few steps with collectives, or a pipeline)");
    }
    if (list.length && !failed_early())
        ADD("", 2, "Not measured: %s.", list.data);
}

static void add_memory(struct table *table, bool is_known, int64_t now, int64_t peak)
{
    table_add_if(table, is_known, "%s (%s)", show_gibibytes(now).text, show_gibibytes(peak).text);
}

/* `gpu` may be NULL. A GPU that has no rank comes with a row that has only a host, and rank -1. */
static void add_row(struct table *table, const struct rank_row *rank, const struct gpu_row *gpu)
{
    AUTO_FREE char *host = copy_until(rank->host, ".");
    AUTO_FREE char *short_host = line_cut(host, HOST_COLUMNS, false);
    table_add_if(table, rank->rank >= 0, "%d", rank->rank);
    table_add_if(table, job.usage->nodes > 1, "%s", short_host);
    if (gpu) {
        table_add(table, "%d", gpu->index);
        table_add(table, gpu->load < 0 ? "?" : "%d%% (%d%%)", (int)gpu->load, (int)gpu->load_peak);
        add_memory(table, true, gpu->memory_used, gpu->memory_peak);
    } else {
        table_add_same(table, 3, "-");
    }
    add_memory(table, rank->rank >= 0, rank->memory, rank->memory_peak);
    table_add_if(table, rank->children_memory > 0, "%s",
                 show_gibibytes(rank->children_memory).text);
}

/* A rank that has not used CUDA yet has the GPU at its own position, if each rank has one. */
static bool belong_together(const struct rank_row *rank, const struct gpu_row *gpu)
{
    const struct usage_rows *usage = job.usage;
    bool is_at_its_position =
        usage->rank_count == usage->gpu_count && rank - usage->ranks == gpu - usage->gpus;
    return (rank->gpu < 0 ? is_at_its_position : rank->gpu == gpu->index) &&
           same_text(rank->host, gpu->host);
}

/* Each rank with its GPU, the ranks with a problem first, and then the GPUs that have no rank. */
static void add_table(void)
{
    const struct usage_rows *usage = job.usage;
    AUTO_TABLE struct table table =
        table_with_titles("RANK|HOST|GPU|LOAD (PEAK)|GPU GiB (PEAK)|RAM GiB (PEAK)|CHILDREN");
    AUTO_FREE bool *has_rank = xcalloc(usage->gpu_count, sizeof *has_rank);
    size_t rows = 0;
    for (int problems = 1; problems >= 0; problems--) {
        FOR_ARRAY (rank, usage->ranks, usage->rank_count) {
            if ((rank->bottlenecks.count || rank->memory_growth > 0) != problems)
                continue;
            const struct gpu_row *own = NULL;
            FOR_ARRAY (gpu, usage->gpus, usage->gpu_count) {
                if (belong_together(rank, gpu)) {
                    own = gpu;
                    has_rank[gpu - usage->gpus] = true;
                }
            }
            if (rows++ < page.detail)
                add_row(&table, rank, own);
        }
    }
    for (size_t i = 0; i < usage->gpu_count; i++)
        if (!has_rank[i] && rows++ < page.detail)
            add_row(&table, &(struct rank_row){usage->gpus[i].host, .rank = -1}, &usage->gpus[i]);
    if (!rows)
        return;
    text_printf(&page.text, "\n");
    table_print(&page.text, &table, page.width);
    if (rows > page.detail)
        ADD("", 1, "and %zu more, which --json lists", rows - page.detail);
}

/* The answer comes first. */
static void fill(void)
{
    const struct training *training = job.performance;
    if (job.cause)
        add_failure();
    add_forecast();
    if (training && !failed_early())
        add_verdict();
    add_not_measured();
    if (page.text.length)
        text_printf(&page.text, "\n");
    add_job();
    add_attempts();
    add_time();
    if (training && training->steps > 0)
        add_steps();
    if (training && training->plot && page.detail > 1)
        add_plot(training->plot);
    add_table();
}

char *show_screen(const struct record *record, struct screen screen)
{
    static struct usage_rows no_usage;
    job = *record;
    if (!job.usage)
        job.usage = &no_usage;
    double *spent = job.time.spent;
    if (spent[TIME_TOTAL] < 0)
        spent[TIME_TOTAL] = job.measured_at - job.created;
    if (!has_trained()) { /* its start cannot be told from the rest */
        spent[TIME_TRAINING] += spent[TIME_STARTING];
        spent[TIME_STARTING] = 0;
    }
    size_t lines = screen.lines < INT_MAX ? MIN(screen.lines, MOST_LINES) : USUAL_LINES;
    page.width = MAX(screen.columns, LEAST_WIDTH);
    page.detail = lines;
    for (fill(); lines_count(&page.text) >= lines && page.detail-- > 1; fill())
        text_free(&page.text);
    return text_take(&page.text);
}
