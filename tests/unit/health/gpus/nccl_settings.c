#include "health/gpus/nccl_settings.h"
#include "rendezvous/net.h"
#include "tests/unit/unit.h"

static const struct {
    const char *pattern, *name;
    bool admitted;
} interfaces[] = {
    {"eth1", "eth10", true},   {"=eth1", "eth10", false},  {"=eth1", "eth1", true},
    {"ib,eth", "eth0", true},  {"^docker0", "lo", true},   {"^docker,lo", "lo", false},
    {"^=eth1", "eth10", true}, {"ib, eth", "eth0", false},
};

TABLE_TEST(interface_rule, interfaces)
{
    ck_assert_int_eq(interface_matches(interfaces[_i].pattern, interfaces[_i].name),
                     interfaces[_i].admitted);
}

TEST(the_first_source_wins)
{
    AUTO_NCCL_SETTINGS struct nccl_settings settings = {0};
    nccl_settings_parse(&settings, "#NCCL_A=0\nNCCL_A=1\r\nNCCL_B = 2\nnoise\n", "user");
    nccl_settings_parse(&settings, "NCCL_A=3\nNCCL_B=4", "admin");
    ck_assert_str_eq(nccl_settings_find(&settings, "NCCL_A")->value, "1");
    ck_assert_str_eq(nccl_settings_find(&settings, "NCCL_B")->source, "admin");
    ck_assert_uint_eq(nccl_settings_find(&settings, "NCCL_A")->files.count, 2);
}

/* A line, and what it should have been: NULL if it is right, "" if that cannot be told. */
static const char *const lines[][2] = {
    {"NCCL_ALGO=Ring", NULL},
    {"  # NCCL_ALGO = Ring", NULL},
    {" \r", NULL},
    {"NCCL_SOCKET_IFNAME==eth0,eth1", NULL},
    {"NCCL_IB_DISABLE= 1 # for now\r", NULL},
    {"NCCL_DEBUG_TIMESTAMP_FORMAT=[%F %T] ", NULL},
    {"NCCL_IB_HCA=", NULL},
    {"NCCL_IB_DISABLE=\"1\"", "NCCL_IB_DISABLE=1"},
    {"NCCL_IB_DISABLE = 1", "NCCL_IB_DISABLE=1"},
    {"NCCL_IB_DISABLE=１", "NCCL_IB_DISABLE=1"},
    {"\tNCCL_DEBUG=INFO", "NCCL_DEBUG=INFO"},
    {"\xef\xbb\xbfNCCL_DEBUG=INFO", "NCCL_DEBUG=INFO"},
    {"export NCCL_DEBUG='INFO'", "NCCL_DEBUG=INFO"},
    {"NCCL_DEBUG=INFO ", "NCCL_DEBUG=INFO"},
    {"NCCL_DEBUG=“INFO”  # loud", "NCCL_DEBUG=INFO"},
    {"NCCL_SOCKET_IFNAME=ib0, eth0", "NCCL_SOCKET_IFNAME=ib0,eth0"},
    {"NCCL_IB_HCA=mlx5_0  mlx5_1", "NCCL_IB_HCA=mlx5_0,mlx5_1"},
    {"NCCL_ALGO=Ring Tree", "NCCL_ALGO=Ring,Tree"},
    {"NCCL_PROTO=^ LL ; allreduce:LL", "NCCL_PROTO=^LL;allreduce:LL"},
    {"NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1", "one setting, and the next on a new line"},
    {"NCCL_IB_DISABLE=1 # or NCCL_NET=Socket", NULL},
    {"NCCL_DEBUG INFO", ""},
    {"NCCL_DEBUG: INFO", ""},
    {"[nccl]", ""},
    {"=1", ""},
};

TABLE_TEST(a_line_that_nccl_misreads, lines)
{
    AUTO_NCCL_SETTINGS struct nccl_settings settings = {0};
    nccl_settings_parse(&settings, lines[_i][0], "nccl.conf");
    ck_assert_uint_eq(settings.misread_count, lines[_i][1] != NULL);
    if (lines[_i][1])
        ck_assert_str_eq(after_prefix(settings.misreads->fix, "on line 1 of nccl.conf, write "),
                         text_or(lines[_i][1], "NAME=VALUE, or put a # before it"));
}
