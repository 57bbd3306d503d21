#include "base/file.h"
#include "health/checks/node_table.h"
#include "launcher/check/report.h"
#include "tests/unit/unit.h"

#include <sys/mman.h>

static json_t *finding(const char *id, const char *status, const char *summary, const char *fix)
{
    return json_pack("{ss ss ss ss}", "id", id, "status", status, "summary", summary, "fix", fix);
}

static json_t *host(const char *name, double busbw, json_t *own_finding)
{
    struct gpu card = {.name = "H200", .fault = ""};
    json_t *row = node_table_row(
        &(struct node_readings){"DGX", &(struct inventory){.items = &card, .count = 1},
                                &(struct gpu_set){0}, true, .busbw = busbw});
    return json_pack("{ss ss s{s[ooooo] s{sf} so}}", "host", name, "problem", "it has exited",
                     "check", "findings", own_finding,
                     finding("host.memlock", "warn", "too little", "raise it"),
                     finding("cluster.nodes", "fail", "node 1: gpu.ecc", "see its report"),
                     finding("cluster.match", "warn", "the driver differs", "use one image"),
                     finding("cluster.outliers", "warn", "behind: node 2\nits table", "look"),
                     "allreduce", "busbw_gbps", busbw, "comparison", row);
}

static json_t *four_hosts(void)
{
    return json_pack("[oooo]", host("ann@a", 400, finding("gpu.ecc", "pass", "none", "")),
                     host("b", 400, finding("gpu.ecc", "fail", "GPU 1: errors", "reset 1")),
                     host("c", 100, finding("gpu.ecc", "pass", "none", "")),
                     host("d", 400, finding("gpu.ecc", "warn", "GPU 2: contained", "reset 2")));
}

/* Each test has a process of its own, so standard output need not be restored. */
static char *report(json_t *hosts, bool json)
{
    struct error err;
    AUTO_CLOSE int fd = memfd_create("out", 0);
    dup2(fd, STDOUT_FILENO);
    struct config config = {.verbosity = VERBOSITY_NORMAL, .check.json = json};
    ck_assert_int_eq(check_report_hosts(&config, hosts, NULL, &err), 1);
    return file_read("/proc/self/fd/%d", fd);
}

TEST(the_screen_has_a_row_for_each_host_and_each_problem_once)
{
    json_auto_t *hosts = four_hosts();
    AUTO_FREE char *screen = report(hosts, false);
    ck_assert_str_eq(screen, "      node  host   GPUs  own busbw GB/s\n"
                             "pass     0  ann@a     1           400.0  H200\n"
                             "fail     1  b         1           400.0  H200\n"
                             "warn     2  c         1   100.0 < 400.0  H200\n"
                             "warn     3  d         1           400.0  H200\n"
                             "      " NODE_TABLE_LEGEND "\n\n"
                             "warn  cluster     the driver differs\n\n"
                             "warn  host.memlock: all hosts: too little\n"
                             "      fix: raise it\n\n"
                             "warn  cluster.match: the driver differs\n"
                             "      fix: use one image\n\n"
                             "warn  cluster.outliers: behind: node 2\n"
                             "      fix: look\n\n"
                             "fail  gpu.ecc: b: GPU 1: errors\n"
                             "      d: GPU 2: contained\n"
                             "      fix: reset 1\n"
                             "      reset 2\n\n"
                             "NOT OK: 1 failure, 3 warnings, 0 passed, 0 skipped, in 0 s\n");
}

TEST(the_json_of_several_hosts_has_the_worst_of_each_finding)
{
    json_auto_t *hosts = four_hosts();
    AUTO_FREE char *text = report(hosts, true);
    json_auto_t *document = json_loads(text, 0, NULL);
    const json_t *first = json_array_get(json_object_get(document, "findings"), 0);
    ck_assert_str_eq(field_text(first, "status"), "fail");
    ck_assert(json_is_false(json_object_get(document, "ok")));
    ck_assert(field_number(json_object_get(document, "allreduce"), "busbw_gbps") == 100);
    ck_assert(json_equal(json_object_get(document, "hosts"), hosts));
    ck_assert_msg(!strstr(text, "comparison") && !strstr(text, "it has exited"), "%s", text);
}

TEST(a_host_without_findings_fails_the_check)
{
    json_auto_t *hosts = json_pack("[{ss sn ss}]", "host", "e", "check", "problem", "ssh ended");
    AUTO_FREE char *screen = report(hosts, false);
    ck_assert_msg(strstr(screen, "\nfail     0  e") && strstr(screen, "ssh ended"), "%s", screen);
}
