#include "launcher/survey.h"

#include "health/scripts.h"
#include "health/visible.h"
#include "launcher/helper.h"

void survey_gpus(struct inventory *inventory, char *const *env, double timeout,
                 enum survey_depth depth)
{
    struct error err;
    json_t *request = json_pack("{sb sb sb}", "health", depth == SURVEY_HEALTH, "use",
                                depth == SURVEY_USE, "default_order", !visible_in_pci_order(env));
    json_t *answer =
        helper_ask(&(struct helper_spec){.name = "inventory", .env = env}, request, timeout, &err);
    if (answer) {
        inventory_from_json(inventory, answer);
        return;
    }
    AUTO_FREE char *problem =
        xformat("the NVIDIA driver (NVML) %s; see whether nvidia-smi answers, and what dmesg says",
                err.text);
    inventory_set_broken(inventory, problem);
}

json_t *survey_libraries(const char *python, char *const *env, double timeout, struct error *err)
{
    struct helper_spec spec = {
        .name = "libraries", .python = python, .source = find_libraries_py, .env = env};
    return helper_ask(&spec, NULL, timeout, err);
}
