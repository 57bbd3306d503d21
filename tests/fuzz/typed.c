/* What people, schedulers and the kernel write. */
#include "base/parse.h"
#include "base/proc.h"
#include "base/spawn.h"
#include "health/gpus/inventory.h"
#include "health/gpus/nccl_settings.h"
#include "launcher/config/options.h"
#include "launcher/gpus/allocation.h"
#include "launcher/gpus/numa.h"
#include "launcher/ranks/plan.h"
#include "rendezvous/net.h"
#include "tests/fuzz/fuzz.h"

TARGET(values)
{
    int whole = 0;
    double number = 0;
    REQUIRE(!parse_int(text, -5, 70000, &whole) || (whole >= -5 && whole <= 70000));
    REQUIRE(!parse_number(text, &number) || (isfinite(number) && number >= 0));
    REQUIRE(!parse_duration(text, &number) || (isfinite(number) && number >= 0));
    show_duration(number > 1e12 ? 0 : number);
    int64_t bytes = 0;
    REQUIRE(!parse_size(text, &bytes) || bytes >= 0);
    parse_bool(text, &(bool){0});
    parse_nearest(text, (const char *const[]){"--gpus", "--nproc-per-node", NULL});
    AUTO_FREE char *name = xstrdup(text);
    AUTO_FREE char *advice =
        nccl_name_advice(&(struct nccl_setting){.name = name, .value = name, .source = name});
    REQUIRE(signal_number(text) >= 0 && signal_number(text) < NSIG);
}

TARGET(command_line)
{
    AUTO_STRV struct strv words = strv_split(text, " \n");
    AUTO_STRV struct strv args = strv_copy(NULL);
    AUTO_STRV struct strv env = strv_copy(NULL);
    for (size_t i = 0; i < words.count; i++)
        strv_add(*words.items[i] >= 'A' && *words.items[i] <= 'Z' ? &env : &args, words.items[i]);
    AUTO_OPTIONS struct options options = {0};
    AUTO_CONFIG struct config config = {0};
    struct error err = {0};
    /* Those options would have us open whatever the input names. */
    if (options_parse(&options, size % 3 ? COMMAND_RUN : (enum command)(size % COMMAND_COUNT),
                      args.items, env.items, &err) < 0 ||
        (!options.values[OPT_SECRET_FILE] && !options.values[OPT_HOSTFILE] &&
         config_read(&config, &options, "gpulaunch", env.items, &err) < 0))
        REQUIRE(err.exit_code == EXIT_USAGE && *err.text);
}

TARGET(gpu_lists)
{
    AUTO_INVENTORY struct inventory inventory;
    json_t *gpus = json_array();
    for (int i = 0; i < 4; i++) {
        AUTO_FREE char *uuid = xformat("%s-%df00ba12-0000", i == 3 ? "MIG" : "GPU", i);
        json_array_append_new(gpus, json_pack("{si si si ss sb}", "index", i - (i == 3),
                                              "pci_ordinal", i, "default_ordinal", 3 - i, "uuid",
                                              uuid, "is_slice", i == 3));
    }
    inventory_from_json(&inventory, json_pack("{ss so}", "driver", "ready", "gpus", gpus));
    AUTO_STRV struct strv lines = strv_split(text, "\n");
    AUTO_STRV struct strv env = strv_copy(NULL);
    if (lines.count > 1)
        env_set(&env, "CUDA_VISIBLE_DEVICES", "%s", lines.items[1]);
    AUTO_TEXT struct text dropped = {0};
    AUTO_GPU_SET struct gpu_set visible = visible_gpus(&inventory, env.items, &dropped);
    AUTO_GPU_SET struct gpu_set chosen = {0};
    gpu_list_select(lines.count ? lines.items[0] : "", &inventory, env.items, &chosen,
                    &(struct error){0});
    gpu_list_continues(text);
    REQUIRE(visible.count <= 4 && chosen.count <= 4);
}

TARGET(places)
{
    int port = 0;
    AUTO_FREE char *host = endpoint_parse(text, &port);
    REQUIRE(port >= 0 && port <= 65535);
    AUTO_STRV struct strv names = {0};
    hostlist_expand(text, 200, &names);
    REQUIRE(names.count <= 200);
    interface_nccl_choice(text, &names);
    AUTO_STRV struct strv env = strv_split(text, " \n");
    struct slurm_job job = env.count ? slurm_read(env.items, true) : (struct slurm_job){0};
    if (job.tasks)
        REQUIRE(job.node < job.step_nodes && job.step_nodes <= job.tasks && job.port < 29400);
}

TARGET(files)
{
    AUTO_NCCL_SETTINGS struct nccl_settings settings = {0};
    nccl_settings_parse(&settings, text, "nccl.conf");
    proc_parse_stat(text, &(struct proc){0});
    struct cpus cpus = cpus_parse(text);
    REQUIRE(cpus_count(&cpus) <= (int)sizeof cpus * 8);
    pci_sysfs_name(text);
    AUTO_STRV struct strv values = strv_split("rank=7 local_rank=${rank}", " ");
    AUTO_FREE char *substituted = plan_substitute(text, &values);
    REQUIRE(strchr(text, '$') || strcmp(substituted, text) == 0);
}
