#include "launcher/check/report.h"

#include "base/host.h"
#include "health/checks/node_table.h"
#include "launcher/console/table.h"
#include "launcher/console/terminal.h"
#include "launcher/process/supervisor.h"

struct host {
    const char *name;
    struct findings findings;
    enum status verdict; /* without the findings that do not tell it from the other hosts */
};

struct report {
    const struct config *config;
    struct findings findings; /* of all hosts together */
    struct host *hosts;
    size_t count;
    const json_t *documents; /* as check_report_hosts takes them; NULL without --hosts */
};

static const char *const status_names[] = {"", "skip", "pass", "warn", "fail"};

/* The screen. */

/* Each has one line. It shows its worst problem, and as many of the passes in `shown` as fit. */
static const struct group {
    const char *title, *ids;
    enum finding_id shown[3];
} groups[] = {
    {"driver", "driver.*", {FIND_DRIVER_PRESENT, FIND_DRIVER_RUNTIME, FIND_DRIVER_FABRIC}},
    {"GPUs", "gpu.*", {FIND_GPU_COUNT, FIND_GPU_NVLINK, FIND_GPU_USERS}},
    {"software", "software.*", {FIND_SOFTWARE_TORCH, FIND_SOFTWARE_NCCL, FIND_SOFTWARE_PYTHON}},
    {"host", "host.* settings.*", {FIND_HOST_SHM, FIND_HOST_INFINIBAND, FIND_HOST_MEMLOCK}},
    {"all-reduce",
     "allreduce.*",
     {FIND_ALLREDUCE_BANDWIDTH, FIND_ALLREDUCE_SUMS, FIND_ALLREDUCE_TRANSPORT}},
    {"deep", "deep.*", {FIND_DEEP_COMPUTE, FIND_DEEP_PAIRS, FIND_DEEP_LOOPBACK}},
    {"cluster", "cluster.*", {FIND_CLUSTER_BANDWIDTH, FIND_CLUSTER_SUMS, FIND_CLUSTER_MATCH}},
};

enum { STATUS_WIDTH = 6, GROUP_WIDTH = 12, ID_WIDTH = 21 };

static size_t screen_width(void)
{
    return terminal_size(STDOUT_FILENO, INT_MAX).columns;
}

static void add_coloured(struct text *page, enum status status, const char *words)
{
    static const enum style styles[] = {STYLE_PLAIN, STYLE_PLAIN, STYLE_GOOD, STYLE_WARNING,
                                        STYLE_BAD};
    text_printf(page, "%s%s%s", terminal_style(STDOUT_FILENO, styles[status]), words,
                terminal_style(STDOUT_FILENO, STYLE_PLAIN));
}

/* Adds the status, the title in a column of that width, and the text. Each of its lines may be
 * broken into `most`. */
static void add_entry(struct text *page, enum status status, const char *title, int width,
                      size_t most, const char *text)
{
    AUTO_STRV struct strv lines = strv_split(text, "\n");
    AUTO_TEXT struct text broken = {0};
    FOR_EACH (line, lines) {
        lines_add(&broken, make_label("      %-*s", width, title).text, screen_width(), most, "%s",
                  *line);
        title = "";
    }
    /* The status takes the place of the first spaces. */
    add_coloured(page, status, text_or(status_names[status], "    "));
    text_printf(page, "%s", text_or(after_prefix(broken.data, "    "), "\n"));
}

static char *first_line(const struct finding *finding)
{
    return copy_until(text_get(&finding->summary), "\n");
}

static void add_group(struct text *page, const struct finding *findings, const struct group *group)
{
    const struct finding *worst = &(struct finding){0};
    for (int id = 0; id < FINDING_COUNT; id++)
        if (is_one_of(finding_ids[id], group->ids) && findings[id].status > worst->status)
            worst = &findings[id];
    AUTO_FREE char *summary = first_line(worst);
    bool has_problem = worst->status >= STATUS_WARN;
    AUTO_TEXT struct text line = {0};
    if (has_problem)
        text_printf(&line, "%s", summary);
    FOR_ARRAY (id, group->shown, COUNT_OF(group->shown)) {
        if (findings[*id].status != STATUS_PASS)
            continue;
        AUTO_FREE char *fact = first_line(&findings[*id]);
        char *path = strstr(fact, " at /");
        if (path)
            *path = '\0';
        size_t end = STATUS_WIDTH + GROUP_WIDTH + line.length + strlen("; ") + strlen(fact);
        if (end <= screen_width())
            text_item(&line, "; ", "%s", fact);
        else if (!line.length || *id == FIND_CLUSTER_BANDWIDTH) /* which is worth its own line */
            text_item(&line, "\n", "%s", fact);
    }
    /* A problem follows in full. */
    if (worst->status)
        add_entry(page, worst->status, group->title, GROUP_WIDTH, has_problem ? 1 : SIZE_MAX,
                  text_or(line.data, summary));
}

static void add_hosts(struct text *page, const struct report *report)
{
    json_auto_t *rows = json_array();
    FOR_ARRAY (host, report->hosts, report->count) {
        json_t *row = json_pack("{so}", "host", encode_text(host->name));
        json_object_update_missing(row, host->findings.comparison);
        json_array_append_new(rows, row);
    }
    AUTO_NODE_TABLE struct node_table table = node_table_make(rows);
    FOR_EACH (node, table.behind)
        report->hosts[*node].verdict = MAX(report->hosts[*node].verdict, STATUS_WARN);
    char **line = table.lines.items;
    add_entry(page, STATUS_NONE, "", 0, 1, *line);
    FOR_ARRAY (host, report->hosts, report->count)
        add_entry(page, host->verdict, "", 0, 1, *++line);
    if (table.behind.count)
        text_printf(page, "      " NODE_TABLE_LEGEND "\n");
    text_printf(page, "\n");
}

static void add_finding(struct text *page, const char *id, const struct finding *finding)
{
    const char *summary = text_get(&finding->summary);
    if (finding->status < STATUS_WARN) {
        add_entry(page, finding->status, make_label("%s ", id).text, ID_WIDTH, SIZE_MAX, summary);
        return;
    }
    text_item(page, "\n", "%s", "");
    AUTO_FREE char *text = xformat("%s: %s\nfix: %s", id, summary, text_get(&finding->fix));
    add_entry(page, finding->status, "", 0, SIZE_MAX, text);
}

static void add_verdict(struct text *page, const struct findings *findings)
{
    size_t warnings = findings_count(findings, STATUS_WARN);
    size_t failures = findings_count(findings, STATUS_FAIL);
    text_item(page, "\n", "%s", "");
    if (failures)
        add_coloured(page, STATUS_FAIL, "NOT OK");
    else if (findings->items[FIND_ALLREDUCE_SUMS].status == STATUS_SKIP)
        add_coloured(page, STATUS_WARN, "OK, but no all-reduce was run");
    else if (findings->items[FIND_CLUSTER_SUMS].status == STATUS_SKIP)
        add_coloured(page, STATUS_WARN, "OK, but no all-reduce was run across the nodes");
    else
        add_coloured(page, STATUS_PASS, "OK");
    text_printf(page, ": %zu failure%s, %zu warning%s, %zu passed, %zu skipped, in %s\n", failures,
                plural(failures), warnings, plural(warnings), findings_count(findings, STATUS_PASS),
                findings_count(findings, STATUS_SKIP), show_duration(findings->seconds).text);
}

static char *as_screen(const struct report *report)
{
    struct text page = {0};
    const struct finding *findings = report->findings.items;
    enum verbosity verbosity = report->config->verbosity;
    if (report->documents && verbosity != VERBOSITY_QUIET)
        add_hosts(&page, report);
    FOR_ARRAY (group, groups, COUNT_OF(groups))
        if (verbosity == VERBOSITY_NORMAL &&
            (!report->documents || same_text(group->title, "cluster")))
            add_group(&page, findings, group);
    enum status least = verbosity == VERBOSITY_VERBOSE ? STATUS_SKIP : STATUS_WARN;
    for (enum status status = least; status <= STATUS_FAIL; status++)
        for (int id = 0; id < FINDING_COUNT; id++)
            if (findings[id].status == status)
                add_finding(&page, finding_ids[id], &findings[id]);
    add_verdict(&page, &report->findings);
    return page.data;
}

/* JSON and JUnit. */

static char *as_json(const struct report *report)
{
    const struct findings *findings = &report->findings;
    json_t *list = json_array();
    for (int id = 0; id < FINDING_COUNT; id++) {
        const struct finding *finding = &findings->items[id];
        if (finding->status)
            json_array_append_new(list,
                                  json_pack("{ss ss so so so so}", "id", finding_ids[id], "status",
                                            status_names[finding->status], "summary",
                                            encode_text(text_get(&finding->summary)), "fix",
                                            encode_text(text_get(&finding->fix)), "gpus",
                                            gpu_set_indices(&finding->gpus), "seconds",
                                            encode_rounded(finding->seconds, 3)));
    }
    json_auto_t *document =
        json_pack("{si sb so so so sO? sO? sO?}", "schema", 1, "ok",
                  !findings_count(findings, STATUS_FAIL), "host", encode_text(host_name()),
                  "seconds", encode_rounded(findings->seconds, 3), "findings", list, "allreduce",
                  findings->allreduce, "cluster", findings->cluster, "hosts", report->documents);
    if (report->config->is_host_node) /* only read_host gets this */
        json_object_set(document, "comparison", findings->comparison);
    return encode_document(document);
}

static char *escape_xml(const char *raw)
{
    AUTO_FREE char *safe = printable(raw);
    struct text out = {0};
    for (const char *c = safe; *c; c++) {
        if (starts_with(c, "\xef\xbf\xbe") || starts_with(c, "\xef\xbf\xbf"))
            c += 2; /* valid UTF-8, but not allowed in XML */
        else
            text_printf(&out, strchr("<>&\"\n", *c) ? "&#%d;" : "%c", *c);
    }
    return text_take(&out);
}

static void add_result(struct text *out, const struct finding *finding)
{
    AUTO_FREE char *summary = escape_xml(text_get(&finding->summary));
    AUTO_FREE char *fix = escape_xml(text_get(&finding->fix));
    AUTO_FREE char *all = xformat("%s: %s%s%s", status_names[finding->status], summary,
                                  *fix ? "&#10;fix: " : "", fix);
    /* GitLab shows the text, and not the message. */
    if (finding->status == STATUS_FAIL)
        text_printf(out, "<failure message=\"%s\">%s</failure>", summary, all);
    if (finding->status == STATUS_SKIP)
        text_printf(out, "<skipped message=\"%s\">%s</skipped>", summary, all);
    text_printf(out, "<system-out>%s</system-out></testcase>\n", all);
}

static char *as_junit(const struct report *report)
{
    struct text out = {0};
    text_printf(&out, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites time=\"%.3f\">\n",
                report->findings.seconds);
    FOR_ARRAY (host, report->hosts, report->count) {
        const struct findings *findings = &host->findings;
        AUTO_FREE char *name = escape_xml(host->name);
        text_printf(&out,
                    "  <testsuite name=\"gpulaunch check\" hostname=\"%s\" time=\"%.3f\" "
                    "tests=\"%zu\" failures=\"%zu\" errors=\"0\" skipped=\"%zu\">\n",
                    name, findings->seconds, FINDING_COUNT - findings_count(findings, STATUS_NONE),
                    findings_count(findings, STATUS_FAIL), findings_count(findings, STATUS_SKIP));
        /* CI systems take cases of one class and name for the same test. */
        AUTO_FREE char *suffix = report->documents ? xformat(".%s", name) : NULL;
        for (int id = 0; id < FINDING_COUNT; id++) {
            const struct finding *finding = &findings->items[id];
            if (!finding->status)
                continue;
            text_printf(&out,
                        "    <testcase classname=\"gpulaunch.check%s\" name=\"%s\" time=\"%.3f\">",
                        or_empty(suffix), finding_ids[id], finding->seconds);
            add_result(&out, finding);
        }
        text_printf(&out, "  </testsuite>\n");
    }
    text_printf(&out, "</testsuites>\n");
    return out.data;
}

static int deliver(const struct report *report, struct result_file *junit, struct error *err)
{
    AUTO_FREE char *text = report->config->check.json ? as_json(report) : as_screen(report);
    writer_write(STDOUT_FILENO, &(struct source){.prefix = ""}, text, strlen(text),
                 WRITE_ONLY_COPY_NOW);
    supervisor_flush_output();
    AUTO_FREE char *xml = junit ? as_junit(report) : NULL;
    if (junit && result_file_write(junit, xml, err) < 0)
        return FAIL(err, EXIT_USAGE, "%s", err->text);
    return findings_count(&report->findings, STATUS_FAIL) > 0;
}

int check_report(const struct config *config, const struct findings *findings,
                 struct result_file *junit, struct error *err)
{
    struct host host = {host_name(), .findings = *findings};
    return deliver(&(struct report){config, *findings, &host, .count = 1}, junit, err);
}

/* Several hosts. */

/* It removes what users are not to get from `entry` and from its `document`. */
static void read_host(struct host *host, json_t *entry, json_t *document)
{
    struct findings *findings = &host->findings;
    host->name = field_text(entry, "host");
    host->verdict = STATUS_PASS;
    findings->seconds = field_number(document, "seconds");
    findings->comparison = json_incref(json_object_get(document, "comparison"));
    json_object_del(document, "comparison");
    size_t i;
    const json_t *item;
    json_array_foreach (json_object_get(document, "findings"), i, item) {
        enum status status = STATUS_FAIL;
        while (status && !same_text(status_names[status], field_text(item, "status")))
            status--;
        for (enum finding_id id = 0; id < FINDING_COUNT; id++) {
            if (!same_text(finding_ids[id], field_text(item, "id")))
                continue;
            finding_note(findings, id, status, field_text(item, "fix"), "%s",
                         field_text(item, "summary"));
            findings->items[id].seconds = field_number(item, "seconds");
        }
    }
    if (findings_count(findings, STATUS_NONE) < FINDING_COUNT) {
        json_object_set(entry, "problem", json_null());
        return;
    }
    host->verdict = STATUS_FAIL;
    FAULT(findings, CLUSTER_JOIN, "run gpulaunch check on that host, or leave it out", "%s",
          field_text(entry, "problem"));
}

/* It gets the worst status. A warning on one host is still shown beside a failure on another. */
static void merge(struct report *report, enum finding_id id)
{
    enum status worst = STATUS_NONE;
    FOR_ARRAY (host, report->hosts, report->count)
        worst = MAX(worst, host->findings.items[id].status);
    bool is_clusters = starts_with(finding_ids[id], "cluster.");
    FOR_ARRAY (host, report->hosts, report->count) {
        const struct finding *own = &host->findings.items[id];
        if (!worst || own->status < MIN(worst, STATUS_WARN))
            continue;
        AUTO_TEXT struct text names = {0};
        bool is_shared = report->count > 1;
        FOR_ARRAY (other, report->hosts, report->count) {
            if (same_text(other->findings.items[id].summary.data, own->summary.data))
                text_item(&names, ", ", "%s", other->name);
            else
                is_shared = false;
        }
        /* A warning on every row of the table would hide the host that differs. */
        if (!is_clusters && !(is_shared && own->status == STATUS_WARN))
            host->verdict = MAX(host->verdict, own->status);
        text_printf(&names, ": ");
        const char *where = names.data;
        if (is_shared)
            where = is_clusters ? "" : "all hosts: ";
        /* The further lines of cluster.outliers are the table of hosts. */
        AUTO_FREE char *summary =
            copy_until(text_get(&own->summary), id == FIND_CLUSTER_OUTLIERS ? "\n" : "");
        struct finding *all =
            finding_note(&report->findings, id, worst, own->fix.data, "%s%s", where, summary);
        all->seconds = fmax(all->seconds, own->seconds);
    }
}

int check_report_hosts(const struct config *config, json_t *documents, struct result_file *junit,
                       struct error *err)
{
    size_t count = json_array_size(documents);
    AUTO_FREE struct host *hosts = xcalloc(count, sizeof *hosts);
    struct report report = {config, .hosts = hosts, count, documents};
    struct findings *all = &report.findings;
    json_t *slowest = NULL; /* of the hosts' own all-reduces; null if one has not passed */
    size_t i;
    json_t *entry;
    json_array_foreach (documents, i, entry) {
        json_t *document = json_object_get(entry, "check");
        json_t *own = json_object_get(document, "allreduce");
        read_host(&hosts[i], entry, document);
        all->seconds = fmax(all->seconds, hosts[i].findings.seconds);
        if (!i || !json_is_object(own) ||
            field_number(own, "busbw_gbps") < field_number(slowest, "busbw_gbps"))
            slowest = own;
        if (!all->cluster)
            all->cluster = json_incref(json_object_get(document, "cluster"));
    }
    all->allreduce = json_incref(slowest);
    for (enum finding_id id = 0; id < FINDING_COUNT; id++)
        if (id != FIND_CLUSTER_NODES) /* it only repeats the hosts' failures */
            merge(&report, id);
    int result = deliver(&report, junit, err);
    FOR_ARRAY (host, hosts, count)
        findings_free(&host->findings);
    findings_free(all);
    return result;
}
