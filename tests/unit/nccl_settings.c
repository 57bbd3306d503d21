#include "health/nccl_settings.h"
#include "rendezvous/interface.h"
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

TEST(the_first_source_wins_and_nothing_is_trimmed)
{
    AUTO_NCCL_SETTINGS struct nccl_settings settings = {0};
    nccl_settings_parse(&settings, "#NCCL_A=0\nNCCL_A=1\r\nNCCL_B = 2\nnoise\n", "user");
    nccl_settings_parse(&settings, "NCCL_A=3\nNCCL_B=4", "admin");
    ck_assert_str_eq(nccl_settings_find(&settings, "NCCL_A")->value, "1");
    ck_assert_str_eq(nccl_settings_find(&settings, "NCCL_B")->source, "admin");
    ck_assert_str_eq(nccl_settings_find(&settings, "NCCL_B ")->value, " 2");
}
