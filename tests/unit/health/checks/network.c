#include "health/checks/checks.h"
#include "health/checks/node_table.h"
#include "health/checks/transport.h"
#include "tests/unit/unit.h"

/* A letter for each port: I is InfiniBand and R is RoCE, at 400 Gb/s; H and S are InfiniBand at
 * half of that, S of another model; E is EFA; N has no device file. A small letter is down. */
static struct rdma_ports *make_ports(const char *letters)
{
    struct rdma_ports *ports = xcalloc(1, sizeof *ports + (strlen(letters) * sizeof *ports->items));
    for (const char *at = letters; *at; at++) {
        struct rdma_port *port = &ports->items[ports->count];
        port->name = make_label("mlx5_%zu:1", ports->count++);
        port->layer = make_label("%s", strchr("Rr", *at) ? "Ethernet" : "InfiniBand");
        if (*at == 'E')
            port->layer = make_label("Unknown");
        port->kind = make_label("%s %d", port->layer.text, *at == 'S');
        port->is_active = isupper(*at);
        port->state = make_label("%s", port->is_active ? "4: ACTIVE" : "1: DOWN");
        port->is_disabled = *at == 'r';
        port->has_device = *at != 'N';
        port->rate = strchr("HS", *at) ? 200 : 400;
    }
    return ports;
}

static struct nccl_settings make_settings(const char *lines)
{
    struct nccl_settings settings = {0};
    nccl_settings_parse(&settings, lines, "nccl.conf");
    return settings;
}

static void expect(struct findings *findings, enum finding_id id, enum status status,
                   const char *words)
{
    const char *said = text_get(&findings->items[id].summary);
    ck_assert_msg(findings->items[id].status == status && strstr(said, words), "%s", said);
    findings_free(findings);
}

static const struct {
    const char *ports, *settings;
    enum status status;
    const char *words;
} hosts[] = {
    {"", "", STATUS_SKIP, "no InfiniBand"},
    {"IIIISSRrRr", "", STATUS_PASS, "8 active ports, with 2800 Gb/s"},
    {"IIRr", "NCCL_IB_HCA=mlx5", STATUS_PASS, "3 active"},
    {"IH", "", STATUS_WARN, "mlx5_1:1 runs at 200 Gb/s, and others of its model at 400"},
    {"HHI", "", STATUS_WARN, "mlx5_2:1 runs at 400"},
    {"IH", "NCCL_IB_HCA=^mlx5_1", STATUS_PASS, "1 active"},
    {"IH", "NCCL_IB_HCA=mlx5_0:1,mlx5_1:2", STATUS_PASS, "1 active"},
    {"IISSSSSSSSH", "NCCL_IB_HCA=mlx5_0,mlx5_1", STATUS_WARN, "mlx5_10:1 runs"},
    {"IISSSSSSSSH", "NCCL_IB_HCA==mlx5_0,mlx5_1", STATUS_PASS, "2 active"},
    {"IISSSSSSSSH", "NCCL_IB_HCA=^=mlx5_10", STATUS_PASS, "10 active"},
    {"i", "", STATUS_WARN, "mlx5_0:1 is 1: DOWN"},
    {"RRrR", "", STATUS_WARN, "mlx5_2:1 is 1: DOWN"},
    {"Rr", "NCCL_IB_HCA=mlx5_0,mlx5_1", STATUS_WARN, "mlx5_1:1 is 1: DOWN"},
    {"IHi", "NCCL_IB_DISABLE=1", STATUS_SKIP, "NCCL_IB_DISABLE=1 excludes"},
    {"E", "NCCL_IB_DISABLE=1", STATUS_PASS, "1 active"},
    {"NN", "", STATUS_WARN, "/dev/infiniband"},
    {"NI", "", STATUS_PASS, "1 active"},
};

static struct findings check_a_host(const char *letters, const char *lines, const struct gpu *gpu,
                                    const char *fact)
{
    AUTO_FREE struct rdma_ports *ports = make_ports(letters);
    AUTO_NCCL_SETTINGS struct nccl_settings settings = make_settings(lines);
    struct findings findings = {0};
    check_host(&findings,
               &(struct facts){.gpus = &(struct gpu_set){&gpu, 1},
                               .settings = &settings,
                               .ports = ports,
                               .software.nccl_version = "",
                               .host = {"", .machine = {(char *[]){(char *)fact, NULL}, 1}},
                               .address = {"192.0.2.1"}});
    return findings;
}

TABLE_TEST(ports_are_judged_among_those_that_nccl_would_use, hosts)
{
    struct findings findings =
        check_a_host(hosts[_i].ports, hosts[_i].settings, &(struct gpu){0}, "no-roce=");
    expect(&findings, FIND_HOST_INFINIBAND, hosts[_i].status, hosts[_i].words);
}

TEST(multi_node_nvlink_needs_an_imex_channel)
{
    const struct gpu gb200 = {.has_fabric_cluster = true};
    struct findings findings = check_a_host("", "", &gb200, "no-roce=");
    expect(&findings, FIND_DRIVER_FABRIC, STATUS_WARN, "no IMEX channel");
    findings = check_a_host("", "", &gb200, "imex-channel=");
    expect(&findings, FIND_DRIVER_FABRIC, STATUS_NONE, "");
    findings = check_a_host("", "NCCL_MNNVL_ENABLE=0", &gb200, "no-roce=");
    expect(&findings, FIND_DRIVER_FABRIC, STATUS_NONE, "");
}

#define TCP(lines)                                                                                 \
    {.network = {"Socket"}, .transports = (char *)"P2P/CUMEM NET/Socket/0", .log = (char *)(lines)}
#define NO_VERBS "Failed to open libibverbs.so[.1]\n"
#define NO_PLUGIN "NET/Plugin: Could not find: libnccl-net.so\n"
#define NO_DEVICE "NET/IB : No device found.\n"

static const struct {
    struct probe_result result;
    const char *ports, *settings;
    enum status status;
    const char *words;
} runs[] = {
    {{.network = {"AWS Libfabric"},
      .transports = (char *)"NET/AWS",
      .log = (char *)"via NET/AWS Libfabric/0/GDRDMA"},
     "E",
     "",
     STATUS_PASS,
     "Libfabric with GPUDir"},
    {TCP(NO_VERBS), "r", "", STATUS_PASS, "Socket"},
    {TCP(NO_VERBS), "N", "", STATUS_WARN, "nodes 0,1: its file in /dev/infiniband"},
    {TCP(NO_VERBS NO_PLUGIN), "I", "", STATUS_WARN, "load libibverbs"},
    {TCP(NO_DEVICE NO_PLUGIN), "E", "", STATUS_WARN, "no network plug-in"},
    {TCP(NO_DEVICE), "I", "", STATUS_WARN, "no adapter"},
    {TCP(NO_DEVICE), "E", "", STATUS_WARN, "unknown"},
    {TCP(""), "N", "NCCL_NET=socket", STATUS_PASS, "Socket, because of NCCL_NET=socket"},
    {TCP(""), "I", "NCCL_IB_HCA=mlx4", STATUS_PASS, "because of NCCL_IB_HCA=mlx4"},
    {TCP(""), "E", "NCCL_NET_PLUGIN=none", STATUS_PASS, "because of NCCL_NET_PLUGIN=none"},
    {{.network = {"Socket"}, .transports = (char *)"P2P/MNNVL"}, "N", "", STATUS_PASS, "P2P/MNNVL"},
    {{.network = {"Socket"}, .transports = (char *)""},
     "N",
     "",
     STATUS_SKIP,
     "did not name"}, /* NVLS */
};

TABLE_TEST(tcp_is_a_fault_only_beside_an_active_port_that_no_setting_excludes, runs)
{
    AUTO_FREE struct rdma_ports *ports = make_ports(runs[_i].ports);
    AUTO_NCCL_SETTINGS struct nccl_settings settings = make_settings(runs[_i].settings);
    struct rdma_use use = rdma_ports_use(ports, &settings);
    json_auto_t *post = transport_describe(&runs[_i].result, &use);
    json_auto_t *posts = json_pack("[OO]", post, post);
    json_auto_t *answer = transport_reduce(posts);
    struct findings findings = {0};
    check_cluster_transport(&findings, answer);
    expect(&findings, FIND_CLUSTER_TRANSPORT, runs[_i].status, runs[_i].words);
}

struct node {
    const char *machine;
    size_t cards, chosen; /* 0 for all */
    double busbw;
    int rate;
    double tflops;
};

static const struct node usual = {"DGX", 8, 0, 436, 3200, 700};

static json_t *make_row(struct node node)
{
    struct gpu cards[8];
    AUTO_GPU_SET struct gpu_set tested = {0};
    for (size_t i = 0; i < node.cards; i++) {
        cards[i] = (struct gpu){.name = "H200", .fault = "", .minor = (int64_t)i};
        if (!node.chosen || i < node.chosen)
            gpu_set_add(&tested, &cards[i]);
    }
    json_auto_t *summary = json_pack("{sf}", "tflops", node.tflops);
    return node_table_row(&(struct node_readings){
        node.machine, &(struct inventory){.items = cards, .count = node.cards}, &tested,
        !node.chosen, summary, node.busbw, .ports = {.count = 8, .rate = node.rate}});
}

static const struct {
    struct node node;
    const char *mark;
} seconds[] = {
    {{"DGX", 8, 0, 350, 3200, 600}, NULL},
    {{"DGX", 8, 0, -1, -1, 0}, NULL},
    {{"DGX", 8, 2, 200, 3200, 700}, NULL},
    {{"another", 4, 0, 100, 400, 400}, NULL},
    {{"DGX", 8, 0, 340, 3200, 700}, "340.0 < 436.0"},
    {{"DGX", 8, 0, 436, 3000, 700}, "3000 < 3200"},
    {{"DGX", 7, 0, 436, 3200, 700}, "7 < 8"},
    {{"DGX", 8, 0, 436, 3200, 500}, "500 < 700"},
};

TABLE_TEST(of_two_nodes_one_is_marked_only_if_they_are_alike, seconds)
{
    json_auto_t *rows = json_pack("[oo]", make_row(usual), make_row(seconds[_i].node));
    json_auto_t *table = node_table_reduce(rows);
    const char *text = field_text(table, "text");
    const char *mark = seconds[_i].mark;
    ck_assert_msg(field_bool(table, "any_behind") == (mark != NULL), "%s", text);
    ck_assert_msg(!mark || (strstr(text, mark) && strstr(text, ": node 1\n")), "%s", text);
}

TEST(the_table_of_a_thousand_nodes_is_short_and_names_all_that_are_behind)
{
    json_auto_t *rows = json_array();
    for (int number = 0; number < 1000; number++) {
        struct node node = usual;
        node.busbw = number == 500 || number >= 900 ? 100 : 400 + (number % 60);
        json_array_append_new(rows, make_row(node));
    }
    json_auto_t *table = node_table_reduce(rows);
    const char *text = field_text(table, "text");
    ck_assert_msg(strstr(text, ": nodes 500,900-999\n") && strstr(text, "\n 500  "), "%s", text);
    ck_assert(strstr(text, "\nand 936 more") && strlen(text) < 10000);
}
