/* The findings on NVLink and PCIe, and the bandwidth that those links should give. */
#include "health/checks/checks.h"

#define NVLINK_EFFICIENCY 0.75 /* of NCCL's figure; all published results at 256 MiB reach it */
#define FASTEST_PCIE 22        /* between CPU sockets, no generation does better */

/* A module on a board, whose NVLinks are wired. A PCIe card has them only through a bridge. */
static bool is_sxm(const struct gpu *gpu)
{
    static const char *const modules[] = {"SXM", "HBM3", " H20", " H800", "B200", "B300"};
    if (strcasestr(gpu->name, "PCIe") || strstr(gpu->name, "NVL"))
        return false;
    for (size_t i = 0; i < COUNT_OF(modules); i++)
        if (strstr(gpu->name, modules[i]))
            return true;
    return gpu->fabric_state > 0 && !strstr(gpu->name, "GH200");
}

void check_nvlink(struct findings *findings, const struct inventory *inventory,
                  const struct gpu *gpu)
{
    json_int_t active = gpu->nvlinks_active;
    /* Some models leave links unused, so compare with the other GPUs of this model. */
    json_int_t usual = 0;
    int same_model = 0;
    for (const struct gpu *other = inventory->gpus; other < inventory->gpus + inventory->count;
         other++) {
        json_int_t own = other->nvlinks_active;
        if (own >= 0 && !other->mig_enabled && strcmp(other->name, gpu->name) == 0) {
            usual = own > usual ? own : usual;
            same_model++;
        }
    }
    if (active < 0 || gpu->mig_enabled) /* MIG turns the links off */
        return;
    if (active == 0 && !is_sxm(gpu))
        SKIP(findings, GPU_NVLINK, "no NVLink is up, as on any PCIe card without a bridge");
    else if (active < usual)
        finding_list_gpu(
            WARN(findings, GPU_NVLINK,
                 "nvidia-smi nvlink --status; then have the GPU reset, or its bridge reseated",
                 "%s: %lld of %lld NVLinks are up", gpu_label(gpu).text, active, usual),
            STATUS_WARN, gpu);
    else if (active == 0 && same_model > 1)
        finding_list_gpu(
            WARN(findings, GPU_NVLINK, "nvidia-smi nvlink --status; " FABRIC_FIX,
                 "no NVLink is up on any of these SXM GPUs, so they communicate through PCIe"),
            STATUS_WARN, gpu);
    else if (active > 0)
        PASS(findings, GPU_NVLINK, "%lld NVLinks are up on each%s", usual,
             is_sxm(gpu) ? "" : " that has a bridge");
}

/* Many slots and cloud machines have fewer lanes than the card, by design. */
static json_int_t possible_width(const struct gpu_set *gpus, const struct rank_result *ranks,
                                 size_t rank)
{
    const struct gpu *gpu = gpus->gpus[rank];
    json_int_t card = gpu->pcie_max_width;
    json_int_t width = gpu->pcie_port_width;
    bool port_known = width > 0;
    for (size_t i = 0; !port_known && i < gpus->count; i++)
        if (strcmp(gpus->gpus[i]->name, gpu->name) == 0 && ranks[i].pcie_width > width)
            width = ranks[i].pcie_width;
    return card < width ? card : width;
}

/* Uses the width under load, because an idle GPU narrows its link to save power. */
void check_pcie(struct findings *findings, const struct gpu_set *gpus,
                const struct rank_result *ranks)
{
    for (size_t i = 0; i < gpus->count; i++) {
        json_int_t width = ranks[i].pcie_width;
        json_int_t possible = possible_width(gpus, ranks, i);
        if (gpus->gpus[i]->numa_node)
            SKIP(findings, GPU_PCIE, "these GPUs reach the CPU through NVLink");
        else if (width > 0 && width < possible)
            finding_list_gpu(WARN(findings, GPU_PCIE,
                                  "reseat the card or its riser, or move it to a full-width slot",
                                  "%s: the link is x%lld under load, of x%lld",
                                  gpu_label(gpus->gpus[i]).text, width, possible),
                             STATUS_WARN, gpus->gpus[i]);
        else if (width > 0 && possible > 0)
            PASS(findings, GPU_PCIE, "x%lld under load", width);
    }
}

/* NCCL's own figures, in GB/s, from its graph/topo.h. */
static double nvlink_speed(json_int_t capability)
{
    if (capability >= 100)
        return 40;
    if (capability == 86 || capability == 75)
        return 12;
    return capability >= 70 ? 20 : 18;
}

/* How many of its links carry an all-reduce on `gpus`. */
static double links_into(const struct gpu_set *gpus, const struct gpu *gpu)
{
    int links = 0;
    for (size_t i = 0; i < gpu->nvlink_ends.count; i++) {
        const char *end = gpu->nvlink_ends.items[i];
        links += strcmp(end, "switch") == 0;
        for (size_t j = 0; *end && j < gpus->count; j++)
            links += same_bus_id(end, gpus->gpus[j]->bus_id);
    }
    if (links)
        return links;
    /* An old driver or a virtual machine does not say where they lead. They are shared between its
     * peers, and a board has at least three, even if we are shown fewer. */
    uint64_t peers = (uint64_t)gpu->nvlink_peers & ~(1ULL << gpu->index % 64);
    return (double)gpu->nvlink_ends.count * (double)(gpus->count - 1) /
           fmax(3, __builtin_popcountll(peers));
}

double check_typical_busbw(const struct gpu_set *gpus, const struct rank_result *ranks,
                           const char **link)
{
    bool all_linked = true;
    double nvlink = INFINITY;
    double pcie = FASTEST_PCIE;
    for (size_t i = 0; i < gpus->count; i++) {
        const struct gpu *gpu = gpus->gpus[i];
        for (size_t j = 0; j < i; j++)
            all_linked &= gpu_has_nvlink_to(gpu, gpus->gpus[j]);
        nvlink =
            fmin(nvlink, NVLINK_EFFICIENCY * links_into(gpus, gpu) * nvlink_speed(gpu->capability));
        json_int_t generation = gpu->pcie_max_generation;
        json_int_t width = ranks[i].pcie_width;
        pcie = fmin(pcie, generation > 0 && generation < 16 && width > 0
                              ? 0.75 * (double)(1 << generation) * (double)width / 16
                              : 0);
    }
    *link = all_linked ? "NVLink" : "PCIe";
    return all_linked ? nvlink : pcie;
}
