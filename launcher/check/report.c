#include "launcher/check/report.h"

#include "base/host.h"
#include "health/checks/node_table.h"
#include "launcher/console/table.h"
#include "launcher/console/terminal.h"
#include "launcher/process/supervisor.h"

struct host {
    const char *name;
    struct findings findings;
    enum status verdict; /* on the host itself, without the findings that all nodes share */
};

struct report {
    const struct findings *findings; /* of all hosts together */
    const struct host *hosts;
    size_t count;
    const json_t *documents; /* as check_report_hosts takes them; NULL without --hosts */
};

static const char *const status_names[] = {"", "skip", "pass", "warn", "fail"};

/* The screen. */

struct page {
    struct text text;
    size_t width;
};

/* Each has one line. It shows as many of the passes in `shown` as fit, in that order. */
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

enum { STATUS_WIDTH = 6, GROUP_WIDTH = 12, ID_WIDTH = 21, LEAST_WIDTH = 50 };

static void add_coloured(struct page *page, enum status status, const char *words)
{
    static const enum style styles[] = {STYLE_PLAIN, STYLE_PLAIN, STYLE_GOOD, STYLE_WARNING,
                                        STYLE_BAD};
    text_printf(&page->text, "%s%s%s", terminal_style(STDOUT_FILENO, styles[status]), words,
                terminal_style(STDOUT_FILENO, STYLE_PLAIN));
}

/* Adds the status, the title in a column of that width, and the text. Each of its lines may be
 * broken into `most`. */
static void add_entry(struct page *page, enum status status, const char *title, int width,
                      size_t most, const char *text)
{
    AUTO_STRV struct strv lines = strv_split(text, "\n");
    AUTO_TEXT struct text broken = {0};
    FOR_EACH (line, lines) {
        lines_add(&broken, make_label("      %-*s", width, title).text, page->width, most, "%s",
                  *line);
        title = "";
    }
    /* The status takes the place of the first spaces. */
    add_coloured(page, status, make_label("%-4s", status_names[status]).text);
    text_printf(&page->text, "%s", text_or(after_prefix(broken.data, "    "), "\n"));
}

static void add_group(struct page *page, const struct findings *findings, const struct group *group)
{
    const struct finding *worst = &(struct finding){0};
    AUTO_TEXT struct text line = {0};
    for (int id = 0; id < FINDING_COUNT; id++) {
        const struct finding *finding = &findings->items[id];
        if (!is_one_of(finding_ids[id], group->ids))
            continue;
        if (finding->status > worst->status)
            worst = finding;
        if (finding->status >= STATUS_WARN)
            text_item(&line, ", ", "%s%s", line.length ? "" : "see ", finding_ids[id]);
    }
    FOR_ARRAY (id, group->shown, COUNT_OF(group->shown)) {
        if (findings->items[*id].status != STATUS_PASS)
            continue;
        AUTO_FREE char *fact = copy_until(text_get(&findings->items[*id].summary), "\n");
        char *path = strstr(fact, " at /");
        if (path)
            *path = '\0';
        bool fits =
            line.length + strlen("; ") + strlen(fact) <= page->width - STATUS_WIDTH - GROUP_WIDTH;
        /* The bandwidth between the nodes is worth a second line. */
        if (fits || !line.length || *id == FIND_CLUSTER_BANDWIDTH)
            text_item(&line, "; ", "%s", fact);
    }
    if (worst->status)
        add_entry(page, worst->status, group->title, GROUP_WIDTH, SIZE_MAX,
                  text_or(line.data, text_get(&worst->summary)));
}

static void add_hosts(struct page *page, const struct report *report)
{
    json_auto_t *rows = json_array();
    FOR_ARRAY (host, report->hosts, report->count) {
        json_t *row = json_pack("{so}", "host", encode_text(host->name));
        json_object_update_missing(row, host->findings.comparison);
        json_array_append_new(rows, row);
    }
    AUTO_NODE_TABLE struct node_table table = node_table_make(rows);
    for (size_t i = 0; i < table.lines.count; i++) {
        enum status status = i ? report->hosts[i - 1].verdict : STATUS_NONE;
        if (numbers_has(&table.behind, (int)i - 1))
            status = MAX(status, STATUS_WARN);
        add_entry(page, status, "", 0, 1, table.lines.items[i]);
    }
    text_printf(&page->text, "%s\n", table.behind.count ? "      " NODE_TABLE_LEGEND "\n" : "");
}

static void add_findings(struct page *page, const struct findings *findings, enum status status)
{
    for (int id = 0; id < FINDING_COUNT; id++) {
        const struct finding *finding = &findings->items[id];
        const char *summary = text_get(&finding->summary);
        if (finding->status != status)
            continue;
        if (status < STATUS_WARN) {
            add_entry(page, status, make_label("%s ", finding_ids[id]).text, ID_WIDTH, SIZE_MAX,
                      summary);
            continue;
        }
        text_item(&page->text, "\n", "%s", "");
        AUTO_FREE char *text =
            xformat("%s: %s\nfix: %s", finding_ids[id], summary, text_get(&finding->fix));
        add_entry(page, status, "", 0, SIZE_MAX, text);
    }
}

static void add_verdict(struct page *page, const struct findings *findings)
{
    size_t warnings = findings_count(findings, STATUS_WARN);
    size_t failures = findings_count(findings, STATUS_FAIL);
    text_item(&page->text, "\n", "%s", "");
    if (failures)
        add_coloured(page, STATUS_FAIL, "NOT OK");
    else if (findings->items[FIND_ALLREDUCE_SUMS].status == STATUS_SKIP)
        add_coloured(page, STATUS_WARN, "OK, but no all-reduce was run");
    else if (findings->items[FIND_CLUSTER_SUMS].status == STATUS_SKIP)
        add_coloured(page, STATUS_WARN, "OK, but no all-reduce was run across the nodes");
    else
        add_coloured(page, STATUS_PASS, "OK");
    text_printf(&page->text, ": %zu failure%s, %zu warning%s, %zu passed, %zu skipped, in %s\n",
                failures, plural(failures), warnings, plural(warnings),
                findings_count(findings, STATUS_PASS), findings_count(findings, STATUS_SKIP),
                show_duration(findings->seconds).text);
}

static char *as_screen(const struct config *config, const struct report *report)
{
    struct page page = {.width = MAX(terminal_size(STDOUT_FILENO, INT_MAX).columns, LEAST_WIDTH)};
    if (report->documents && config->verbosity != VERBOSITY_QUIET)
        add_hosts(&page, report);
    FOR_ARRAY (group, groups, COUNT_OF(groups))
        if (config->verbosity == VERBOSITY_NORMAL &&
            (!report->documents || same_text(group->title, "cluster")))
            add_group(&page, report->findings, group);
    enum status least = config->verbosity == VERBOSITY_VERBOSE ? STATUS_SKIP : STATUS_WARN;
    for (enum status status = least; status <= STATUS_FAIL; status++)
        add_findings(&page, report->findings, status);
    add_verdict(&page, report->findings);
    return text_take(&page.text);
}

/* JSON and JUnit. */

static char *as_json(const struct report *report)
{
    const struct findings *findings = report->findings;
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
        json_pack("{si sb so so so sO? sO? sO? sO?}", "schema", 1, "ok",
                  !findings_count(findings, STATUS_FAIL), "host", encode_text(host_name()),
                  "seconds", encode_rounded(findings->seconds, 3), "findings", list, "allreduce",
                  findings->allreduce, "cluster", findings->cluster, "comparison",
                  findings->comparison, "hosts", report->documents);
    return encode_document(document);
}

static void add_xml(struct text *out, const char *before, const char *raw, const char *after)
{
    AUTO_FREE char *safe = printable(raw);
    text_printf(out, "%s", before);
    for (const char *c = safe; *c; c++) {
        if (starts_with(c, "\xef\xbf\xbe") || starts_with(c, "\xef\xbf\xbf"))
            c += 2; /* valid UTF-8, but not allowed in XML */
        else if (strchr("<>&\"\n", *c))
            text_printf(out, "&#%d;", *c);
        else
            text_add(out, c, 1);
    }
    text_printf(out, "%s", after);
}

static void add_case(struct text *out, const char *class, const char *id,
                     const struct finding *finding)
{
    const char *summary = text_get(&finding->summary);
    AUTO_FREE char *all = xformat("%s: %s%s%s", status_names[finding->status], summary,
                                  finding->fix.length ? "\nfix: " : "", text_get(&finding->fix));
    add_xml(out, "    <testcase classname=\"", class, "\"");
    text_printf(out, " name=\"%s\" time=\"%.3f\">", id, finding->seconds);
    if (finding->status == STATUS_FAIL || finding->status == STATUS_SKIP) {
        const char *tag = finding->status == STATUS_FAIL ? "failure" : "skipped";
        add_xml(out, make_label("<%s message=\"", tag).text, summary, "\">");
        /* GitLab shows this text, and not the message. */
        add_xml(out, "", all, make_label("</%s>", tag).text);
    }
    add_xml(out, "<system-out>", all, "</system-out></testcase>\n");
}

static char *as_junit(const struct report *report)
{
    struct text out = {0};
    text_printf(&out, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites time=\"%.3f\">\n",
                report->findings->seconds);
    FOR_ARRAY (host, report->hosts, report->count) {
        const struct findings *findings = &host->findings;
        add_xml(&out, "  <testsuite name=\"gpulaunch check\" hostname=\"", host->name, "\"");
        text_printf(&out,
                    " time=\"%.3f\" tests=\"%zu\" failures=\"%zu\" errors=\"0\" skipped=\"%zu\">\n",
                    findings->seconds, FINDING_COUNT - findings_count(findings, STATUS_NONE),
                    findings_count(findings, STATUS_FAIL), findings_count(findings, STATUS_SKIP));
        /* CI systems take cases of one class and name for the same test. */
        AUTO_FREE char *class = report->documents ? xformat("gpulaunch.check.%s", host->name)
                                                  : xstrdup("gpulaunch.check");
        for (int id = 0; id < FINDING_COUNT; id++)
            if (findings->items[id].status)
                add_case(&out, class, finding_ids[id], &findings->items[id]);
        text_printf(&out, "  </testsuite>\n");
    }
    text_printf(&out, "</testsuites>\n");
    return text_take(&out);
}

static int deliver(const struct config *config, const struct report *report,
                   struct result_file *junit, struct error *err)
{
    AUTO_FREE char *text = config->check.json ? as_json(report) : as_screen(config, report);
    writer_write(STDOUT_FILENO, &(struct source){.prefix = ""}, text, strlen(text),
                 WRITE_ONLY_COPY_NOW);
    supervisor_flush_output();
    AUTO_FREE char *xml = as_junit(report);
    if (junit && result_file_write(junit, xml, err) < 0)
        return FAIL(err, EXIT_USAGE, "%s", err->text);
    return findings_count(report->findings, STATUS_FAIL) > 0;
}

int check_report(const struct config *config, const struct findings *findings,
                 struct result_file *junit, struct error *err)
{
    struct host host = {.name = host_name(), .findings = *findings};
    return deliver(config, &(struct report){findings, &host, 1, NULL}, junit, err);
}

/* Several hosts. */

static void read_host(struct host *host, const json_t *entry, const json_t *document)
{
    struct findings *findings = &host->findings;
    host->name = field_text(entry, "host");
    findings->seconds = field_number(document, "seconds");
    findings->comparison = json_incref(json_object_get(document, "comparison"));
    size_t i;
    const json_t *item;
    json_array_foreach (json_object_get(document, "findings"), i, item) {
        enum finding_id id = 0;
        while (id < FINDING_COUNT && !same_text(finding_ids[id], field_text(item, "id")))
            id++;
        enum status status = STATUS_FAIL;
        while (status && !same_text(status_names[status], field_text(item, "status")))
            status--;
        if (id == FINDING_COUNT)
            continue;
        finding_note(findings, id, status, field_text(item, "fix"), "%s",
                     field_text(item, "summary"));
        findings->items[id].seconds = field_number(item, "seconds");
        if (!starts_with(finding_ids[id], "cluster."))
            host->verdict = MAX(host->verdict, status);
    }
    if (!host->verdict) {
        host->verdict = STATUS_FAIL;
        FAULT(findings, CLUSTER_JOIN, "run gpulaunch check on that host, or leave it out", "%s",
              text_or(field_text(entry, "problem"), "it sent no findings"));
    }
}

/* The hosts on which a finding has this summary, and a colon. Nothing for the cluster's own. */
static char *name_hosts(const struct report *report, enum finding_id id, const char *summary)
{
    AUTO_STRV struct strv names = {0};
    FOR_ARRAY (host, report->hosts, report->count)
        if (same_text(host->findings.items[id].summary.data, summary))
            strv_add(&names, host->name);
    if (names.count == report->count)
        return xstrdup(starts_with(finding_ids[id], "cluster.") ? "" : "all hosts: ");
    AUTO_FREE char *list = strv_join(&names, ", ");
    return xformat("%s: ", list);
}

/* It gets the worst status. A warning on one host is still shown beside a failure on another. */
static void merge(struct findings *all, const struct report *report, enum finding_id id)
{
    enum status worst = STATUS_NONE;
    FOR_ARRAY (host, report->hosts, report->count)
        worst = MAX(worst, host->findings.items[id].status);
    FOR_ARRAY (host, report->hosts, report->count) {
        const struct finding *own = &host->findings.items[id];
        if (!worst || own->status < MIN(worst, STATUS_WARN))
            continue;
        AUTO_FREE char *hosts = name_hosts(report, id, own->summary.data);
        /* The further lines of cluster.outliers are the table of hosts. */
        AUTO_FREE char *summary =
            copy_until(text_get(&own->summary), id == FIND_CLUSTER_OUTLIERS ? "\n" : "");
        finding_note(all, id, worst, own->fix.data, "%s%s", hosts, summary);
        all->items[id].seconds = fmax(all->items[id].seconds, own->seconds);
    }
}

int check_report_hosts(const struct config *config, const json_t *documents,
                       struct result_file *junit, struct error *err)
{
    size_t count = json_array_size(documents);
    AUTO_FREE struct host *hosts = xcalloc(count, sizeof *hosts);
    struct findings all = {0};
    struct report report = {&all, hosts, count, documents};
    json_t *slowest = NULL; /* of the hosts' own all-reduces; null if one has not passed */
    for (size_t i = 0; i < count; i++) {
        const json_t *document = json_object_get(json_array_get(documents, i), "check");
        json_t *own = json_object_get(document, "allreduce");
        read_host(&hosts[i], json_array_get(documents, i), document);
        all.seconds = fmax(all.seconds, hosts[i].findings.seconds);
        if (!i || !json_is_object(own) ||
            field_number(own, "busbw_gbps") < field_number(slowest, "busbw_gbps"))
            slowest = own;
        if (!all.cluster)
            all.cluster = json_incref(json_object_get(document, "cluster"));
    }
    all.allreduce = json_incref(slowest);
    for (enum finding_id id = 0; id < FINDING_COUNT; id++)
        if (id != FIND_CLUSTER_NODES) /* it only repeats the hosts' failures */
            merge(&all, &report, id);
    int result = deliver(config, &report, junit, err);
    FOR_ARRAY (host, hosts, count)
        findings_free(&host->findings);
    findings_free(&all);
    return result;
}
