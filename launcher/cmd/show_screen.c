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

struct page {
    const struct record *job;
    size_t width;
    size_t detail; /* the most lines for a list */
    struct text text;
};

#define ADD(page, label, lines, ...)                                                               \
    lines_add(&(page)->text, label, (page)->width, lines, __VA_ARGS__)

/* Whether a rank has made a step, a batch or a collective. Only from then on is "gc" measured. */
static bool has_trained(const struct record *job)
{
    const struct training *training = job->performance;
    return training && (training->steps > 0 || !strv_has(&training->not_measured, "gc"));
}

static bool has_trained_enough(const struct record *job)
{
    return has_trained(job) && job->time.spent[TIME_TRAINING] >= SECONDS_TO_JUDGE;
}

/* Then there is no speed to explain. */
static bool failed_early(const struct record *job)
{
    return job->cause && job->performance && !has_trained_enough(job);
}

/* Paths are shown from the job's folder on. */
static void add_lines(struct page *page, const char *text, size_t most)
{
    AUTO_STRV struct strv lines = strv_split(text, "\n");
    size_t end = lines_count(&page->text) + most;
    FOR_EACH (line, lines) {
        const char *words = *line + strspn(*line, " ");
        ADD(page, "  ", end - lines_count(&page->text), "%s",
            text_or(after_prefix(after_prefix(words, page->job->folder), "/"), words));
    }
}

static void add_failure(struct page *page)
{
    const struct record *job = page->job;
    const struct cause *cause = job->cause;
    AUTO_TEXT struct text title = {0};
    static const char *const ends[] = {[JOB_STOPPED] = "Stopped", [JOB_UNKNOWN] = "Out of reach"};
    text_printf(&title, "%s after %s%s.", text_or(ends[job->state], "Failed"),
                show_span(job->time.spent[TIME_TOTAL]).text,
                failed_early(job) && job->performance->steps <= 0 ? ", before the first step" : "");
    /* The report begins with who has failed, and then has the error. */
    const char *error = strstr(cause->message, cause->summary);
    AUTO_TEXT struct text story = {0};
    if (cause->kind == CAUSE_EXCEPTION && cause->exception && error > cause->message) {
        AUTO_FREE char *who = xstrndup(cause->message, (size_t)(error - cause->message) - 1);
        *who = (char)toupper(*who);
        text_printf(&title, " %s",
                    same_text(who, "All 2 ranks raised") ? "Both ranks raised" : who);
        text_printf(&story, "%s", field_text(cause->exception, "type"));
        if (*field_text(cause->exception, "text"))
            text_printf(&story, ": %s", field_text(cause->exception, "text"));
    }
    text_printf(&page->text, "%s", terminal_style(STDOUT_FILENO, STYLE_BOLD));
    ADD(page, "", 2, "%s", title.data);
    text_printf(&page->text, "%s", terminal_style(STDOUT_FILENO, STYLE_PLAIN));
    add_lines(page, text_or(story.data, cause->message), 3 * page->detail);
    AUTO_TEXT struct text frames = {0};
    if (story.data)
        stack_describe(&frames, json_object_get(cause->exception, "frames"), 1);
    add_lines(page, frames.data, 3);
}

static void add_job(struct page *page)
{
    const struct record *job = page->job;
    double now = clock_read(CLOCK_REALTIME);
    AUTO_FREE char *name = line_cut(job->name, page->width / 4, false);
    AUTO_TEXT struct text title = {0};
    text_printf(&title, *name ? "%s (%s)" : "%s", job->id, name);
    text_printf(&title, ": %s", job_state_names[job->state]);
    if (job->ended > 0)
        text_printf(&title, " %s ago", show_span(now - job->ended).text);
    else if (now - job->measured_at > STALE_AFTER)
        text_printf(&title, " as of %s ago", show_span(now - job->measured_at).text);
    if (job->exit_code > 0)
        text_printf(&title, ", exit code %d", job->exit_code);
    if (*job->waits_for)
        text_printf(&title, ", waits for %s", job->waits_for);
    AUTO_FREE char *command = strv_command(&job->command);
    AUTO_FREE char *folder = line_cut(job->folder, page->width - LABEL, false);
    AUTO_FREE char *python = line_cut(job->python, page->width - LABEL, false);
    ADD(page, "Job        ", 2, "%s", title.data);
    ADD(page, "Command    ", MIN(page->detail, 3), "%s", command);
    ADD(page, "Folder     ", 1, "%s", folder);
    ADD(page, "Python     ", 1, "%s", python);

    AUTO_TEXT struct text place = {0};
    text_add_list(&place, NULL, &job->gpus);
    AUTO_FREE char *hosts = strv_join(&job->hosts, ", ");
    if (*hosts)
        ADD(page, "Hosts      ", 2, "%s", hosts);
    else
        ADD(page, "GPUs       ", 1,
            job->usage->nodes > 1 ? "%s on %s, which is one of %d nodes" : "%s on %s",
            text_or(place.data, "none"), job->host, job->usage->nodes);
}

static void add_attempts(struct page *page)
{
    const struct record *job = page->job;
    size_t count = job->history_count;
    size_t shown = MIN(count, page->detail);
    if (shown < count)
        ADD(page, "Attempts   ", 1, "%.0f before these; see --json", job->attempts - (double)shown);
    for (size_t i = count - shown; count > 1 && i < count; i++) {
        const struct past_attempt *attempt = &job->history[i];
        const struct cause *cause = attempt->cause;
        struct label who = {""};
        const char *outcome = job_state_names[job->state];
        if (cause && cause->rank >= 0)
            who = make_label("rank %d: ", cause->rank);
        if (cause)
            outcome = cause->summary;
        else if (attempt->ended > 0 && (i + 1 < count || job->exit_code))
            outcome = "ended with no failure of its own";
        double end = attempt->ended > 0 ? attempt->ended : job->measured_at;
        ADD(page, make_label("Attempt %-2d ", attempt->attempt).text, 1, "%s, %s%s",
            show_span(end - attempt->started).text, who.text, outcome);
    }
}

static void add_time(struct page *page)
{
    struct times times = page->job->time;
    double *spent = times.spent;
    if (!has_trained(page->job)) { /* so its start cannot be told from the rest */
        spent[TIME_TRAINING] += spent[TIME_STARTING];
        spent[TIME_STARTING] = 0;
    }
    AUTO_TEXT struct text uses = {0};
    for (int use = TIME_QUEUED; use < TIME_USE_COUNT; use++) {
        bool is_running = use == TIME_TRAINING && !has_trained(page->job);
        if (spent[use] >= 0.5)
            text_item(&uses, ", ", "%s %s", is_running ? "running" : time_fields[use].name,
                      show_span(spent[use]).text);
    }
    ADD(page, "Time       ", 2, uses.data ? "%s: %s" : "%s", show_span(spent[TIME_TOTAL]).text,
        uses.data);
}

static void add_steps(struct page *page)
{
    const struct record *job = page->job;
    double speed = job->performance->steps_per_second;
    AUTO_TEXT struct text line = {0};
    if (speed >= 0)
        text_printf(&line, record_is_live(job) ? ", now %s a second" : ", %s a second",
                    show_speed(speed).text);
    if (speed > 0 && speed < 1)
        text_printf(&line, " (%s each)", show_duration(fmin(1 / speed, 1e9)).text);
    ADD(page, "Steps      ", 1, "%lld%s", (long long)job->performance->steps, text_get(&line));
}

/* Each row has two heights, "." and ":". */
static void add_plot(struct page *page, const struct plot *plot)
{
    size_t room = page->width - LABEL - strlen(" 180 min");
    size_t stride = (plot->count + room - 1) / room;
    double top = 0;
    FOR_ARRAY (speed, plot->speeds, plot->count)
        top = fmax(top, *speed);
    if (plot->count < 2 || top <= 0)
        return;
    struct label scale[PLOT_ROWS] = {{"0"},
                                     [PLOT_ROWS - 1] = make_label("%s/s", show_speed(top).text)};
    struct text *text = &page->text;
    for (int row = PLOT_ROWS - 1; row >= 0; row--) {
        const char *marks = row ? " .:" : "_.:";
        text_printf(text, "%*.*s |", LABEL - 2, LABEL - 2, scale[row].text);
        for (size_t i = 0; i < plot->count; i += stride) {
            double height = round(2 * PLOT_ROWS * (plot->speeds[i] / top)) - (2 * row);
            text_add(text, &marks[(int)fmax(0, fmin(2, height))], 1);
        }
        if (!row)
            text_printf(text, " %s", show_span((double)plot->count * plot->interval).text);
        while (text->data[text->length - 1] == ' ')
            text->length--;
        text_printf(text, "\n");
    }
}

/* A sentence on host memory that grows towards its limit. */
static void add_forecast(struct page *page)
{
    const struct record *job = page->job;
    const struct rank_row *first = NULL;
    AUTO_NUMBERS struct numbers ranks = {0};
    double growth = 0;
    FOR_ARRAY (rank, job->usage->ranks, job->usage->rank_count) {
        if (rank->memory_growth <= 0)
            continue;
        numbers_add(&ranks, rank->rank & 0xffffff);
        growth += (double)rank->memory_growth;
        if (!first || rank->memory_seconds_left < first->memory_seconds_left)
            first = rank;
    }
    if (!first || (!has_trained_enough(job) && job->time.spent[TIME_TOTAL] < LONGEST_IMPORT))
        return;
    AUTO_TEXT struct text who = {0};
    text_add_list(&who, "rank", &ranks);
    struct label left = {"towards"};
    if (first->memory_seconds_left >= 0 && record_is_live(job))
        left =
            make_label("which leaves about %s until", show_span(first->memory_seconds_left).text);
    ADD(page, "", 3, "The RAM of %s %s by %s a minute, %s the limit of %s.", who.data,
        record_is_live(job) ? "grows" : "grew", show_size((uint64_t)fmin(60 * growth, 1e18)).text,
        left.text, show_size((uint64_t)first->memory_limit).text);
}

static const char *const cause_titles[] = {[COUNTER_DATA] = "waiting for data",
                                           [COUNTER_CPU] = "waiting for a CPU",
                                           [COUNTER_GC] = "garbage collection",
                                           [COUNTER_THROTTLE] = "GPU throttling",
                                           [CAUSE_STRAGGLER] = "waiting for a slow rank"};

/* `data` is the largest share of any rank. */
static void add_nothing_found(struct page *page, double data)
{
    AUTO_TEXT struct text list = {0};
    for (int cause = 0; cause <= CAUSE_STRAGGLER; cause++) {
        if (usage_measures(page->job->usage, cause))
            text_item(&list, ", ", "%s", cause_titles[cause]);
        if (cause == COUNTER_DATA && data >= 0)
            text_printf(&list, " (%.0f %% of the time at most%s)", 100 * fmin(data, 1),
                        data >= LEAST_SHARE ? ", but only briefly, or while GPUs are busy" : "");
    }
    ADD(page, "", 4,
        "No bottleneck was found in: %s. Slow kernels, a slow GPU and a slow network cannot be "
        "seen from the host.",
        text_get(&list));
}

static void add_verdict(struct page *page)
{
    const struct record *job = page->job;
    const struct training *training = job->performance;
    double data = -1;
    bool is_judged = false;
    FOR_ARRAY (rank, job->usage->ranks, job->usage->rank_count) {
        if (rank->shares) {
            is_judged = true;
            data = fmax(data, rank->shares->spent[COUNTER_DATA]);
        }
    }
    if (training->stalled_for > 0 && record_is_live(job))
        ADD(page, "", 3,
            "It has made no progress for %s; gpulaunch stacks %s shows where its ranks are.",
            show_span(training->stalled_for).text, job->id);
    else if (training->bottleneck)
        ADD(page, "", 4, "%s.", field_text(training->bottleneck, "message"));
    else if (!is_judged || !has_trained_enough(job))
        ADD(page, "", 3,
            "What holds it back is not known: that takes %d s of steps, batches or collectives.",
            SECONDS_TO_JUDGE);
    else
        add_nothing_found(page, data);
}

static void add_not_measured(struct page *page)
{
    const struct record *job = page->job;
    const struct strv *names =
        job->performance ? &job->performance->not_measured : &(struct strv){0};
    AUTO_TEXT struct text list = {0};
    if (job->attempts < 0)
        text_printf(&list, "attempts, speed and usage, since an earlier release started this job");
    else if (job->attempts > 0 && !job->performance && !job->cause)
        text_printf(&list,
                    "steps and what holds it back, since no rank with the hook has imported torch");
    if (strv_has(names, "steps"))
        text_item(&list, ", ", "steps (no torch optimizer was seen)");
    if (strv_has(names, "data"))
        text_item(&list, ", ", "waiting for data (no DataLoader was seen)");
    if (has_trained_enough(job)) { /* the others are read only once it trains */
        if (strv_has(names, "cpu"))
            text_item(&list, ", ", "waiting for a CPU");
        if (strv_has(names, "throttle") && job->gpus.count)
            text_item(&list, ", ", "GPU throttling");
        if (strv_has(names, "straggler") && (job->usage->rank_count > 1 || job->usage->nodes > 1))
            text_item(&list, ", ",
                      "waiting for a slow rank (too few steps with collectives, or a pipeline)");
    }
    if (list.length && !failed_early(job))
        ADD(page, "", 2, "Not measured: %s.", list.data);
}

static struct label show_memory(int64_t now, int64_t peak)
{
    return make_label("%s (%s)", show_gibibytes(now).text, show_gibibytes(peak).text);
}

/* Either row may be NULL. */
static void add_row(struct table *table, const struct usage_rows *usage,
                    const struct rank_row *rank, const struct gpu_row *gpu)
{
    enum { RANK, HOST, GPU, LOAD, GPU_MEMORY, HOST_MEMORY, CHILDREN, COLUMNS };
    struct label cells[COLUMNS] = {0};
    AUTO_FREE char *host = copy_until(rank ? rank->host : gpu->host, ".");
    AUTO_FREE char *short_host = line_cut(host, HOST_COLUMNS, false);
    if (usage->nodes > 1)
        cells[HOST] = make_label("%s", short_host);
    if (rank) {
        cells[RANK] = make_label("%d", rank->rank);
        cells[HOST_MEMORY] = show_memory(rank->memory, rank->memory_peak);
        if (rank->children_memory > 0)
            cells[CHILDREN] = show_gibibytes(rank->children_memory);
    }
    if (gpu) {
        cells[GPU] = make_label("%d", gpu->index);
        cells[LOAD] =
            make_label(gpu->load < 0 ? "?" : "%d%% (%d%%)", (int)gpu->load, (int)gpu->load_peak);
        cells[GPU_MEMORY] = show_memory(gpu->memory_used, gpu->memory_peak);
    }
    FOR_ARRAY (cell, cells, COLUMNS)
        table_add(table, "%s", text_or(cell->text, "-"));
}

/* Each rank with its GPU, the ranks with a problem first, and then the GPUs that have no rank. */
static void add_table(struct page *page)
{
    const struct usage_rows *usage = page->job->usage;
    AUTO_TABLE struct table table =
        table_with_titles("RANK|HOST|GPU|LOAD (PEAK)|GPU GiB (PEAK)|RAM GiB (PEAK)|CHILDREN");
    AUTO_FREE bool *has_rank = xcalloc(usage->gpu_count, sizeof *has_rank);
    size_t rows = 0;
    for (int problems = 1; problems >= 0; problems--) {
        FOR_ARRAY (rank, usage->ranks, usage->rank_count) {
            if ((rank->bottlenecks.count || rank->memory_growth > 0) != problems)
                continue;
            const struct gpu_row *own = NULL;
            FOR_ARRAY (gpu, usage->gpus, usage->gpu_count)
                if (rank->gpu == gpu->index && same_text(rank->host, gpu->host))
                    own = gpu;
            if (own)
                has_rank[own - usage->gpus] = true;
            if (rows++ < page->detail)
                add_row(&table, usage, rank, own);
        }
    }
    for (size_t i = 0; i < usage->gpu_count; i++)
        if (!has_rank[i] && rows++ < page->detail)
            add_row(&table, usage, NULL, &usage->gpus[i]);
    if (!rows)
        return;
    text_printf(&page->text, "\n");
    table_print(&page->text, &table, page->width);
    if (rows > page->detail)
        ADD(page, "", 1, "and %zu more, which --json lists", rows - page->detail);
}

/* The answer comes first. */
static void fill(struct page *page)
{
    const struct record *job = page->job;
    const struct training *training = job->performance;
    if (job->cause)
        add_failure(page);
    add_forecast(page);
    if (training && !failed_early(job))
        add_verdict(page);
    add_not_measured(page);
    if (page->text.length)
        text_printf(&page->text, "\n");
    add_job(page);
    add_attempts(page);
    add_time(page);
    if (training && training->steps > 0)
        add_steps(page);
    if (training && training->plot && page->detail > 1)
        add_plot(page, training->plot);
    add_table(page);
}

char *show_screen(const struct record *record, struct screen screen)
{
    struct record job = *record;
    struct usage_rows no_usage = {0};
    if (!job.usage)
        job.usage = &no_usage;
    if (job.time.spent[TIME_TOTAL] < 0)
        job.time.spent[TIME_TOTAL] = job.measured_at - job.created;
    size_t lines = screen.lines < INT_MAX ? MIN(screen.lines, MOST_LINES) : USUAL_LINES;
    for (size_t detail = lines;; detail--) {
        struct page page = {&job, MAX(screen.columns, LEAST_WIDTH), detail, {0}};
        fill(&page);
        if (lines_count(&page.text) < lines || detail <= 1)
            return page.text.data;
        text_free(&page.text);
    }
}
