/* The findings on what surrounds the GPUs: software.*, host.* and settings.*. */
#include "base/host.h"
#include "health/checks/checks.h"
#include "health/checks/siblings.h"
#include "health/known_errors.h"
#include "health/machine_facts.h"

/* Below these limits a finding warns. Those for /dev/shm and files are in machine_facts.h. */
#define LEAST_LOCKED (1LL << 20)
#define LEAST_LOCKED_WITH_RDMA (4LL << 30)
#define LEAST_STACK (4LL << 20)

#define MOSTLY_ACTIVE 0.75 /* if this share of like ports is active, all are meant to be */

#define INSTALL_TORCH                                                                              \
    "pip install --force-reinstall torch  # a CUDA build; or choose another interpreter with "     \
    "--python"

#ifdef __x86_64__
#define IOMMU_OPTION "iommu=pt"
#else
#define IOMMU_OPTION "iommu.passthrough=1"
#endif

/* Python, torch, the CUDA runtime and NCCL */

/* A library fails only if a file was named for it, and that cannot be loaded. */
static void check_library(struct findings *findings, enum finding_id id, const char *option,
                          const char *name, const char *version, struct library_facts library)
{
    AUTO_FREE char *fix =
        xformat("install a CUDA build of torch, or give %s a file that can be loaded", option);
    if (*library.problem)
        finding_note(findings, id, library.is_named ? STATUS_FAIL : STATUS_WARN, fix, "%s",
                     library.problem);
    finding_note(findings, id, STATUS_PASS, NULL, "%s %s at %s%s", name, version, library.path,
                 library.is_named ? "" : " (the loader's)");
}

/* Returns whether a wrong NCCL explains why torch cannot be imported. */
static bool check_shadow(struct findings *findings, const struct facts *facts)
{
    const char *wanted = facts->libraries->nccl_wanted;
    const char *path = facts->libraries->nccl;
    const char *version =
        same_text(path, facts->software.nccl.path) ? facts->software.nccl_version : "";
    const char *wanted_version = after_prefix(strstr(wanted, "=="), "==");
    const char *missing = strstr(facts->torch.error, "undefined symbol: nccl");
    AUTO_FREE char *fix = xformat(
        "remove that copy, or take it out of LD_PRELOAD, LD_LIBRARY_PATH and PYTHONPATH%s%s",
        *wanted ? "; then: pip install --force-reinstall --no-deps " : "", wanted);
    if (missing)
        FAULT(findings, SOFTWARE_SHADOW, fix,
              "torch loads NCCL %s from %s, which is missing a function that torch needs: %s",
              version, path, missing);
    else if (!wanted_version || !*version)
        SKIP(findings, SOFTWARE_SHADOW,
             "the NCCL version that this torch was built for is unknown");
    else if (strverscmp(version, wanted_version) < 0 && !starts_with(wanted_version, version))
        WARN(findings, SOFTWARE_SHADOW, fix, "torch loads NCCL %s from %s, but was built for %s",
             version, path, wanted_version);
    else
        PASS(findings, SOFTWARE_SHADOW, "torch was built for NCCL %s, and loads %s", wanted_version,
             version);
    return missing;
}

/* Machine code runs on later minor versions of its architecture, and PTX on all later ones. */
static void check_architecture(struct findings *findings, const struct gpu *gpu, const char *built)
{
    int capability = (int)gpu->capability;
    enum status status = STATUS_FAIL;
    const char *effect = "";
    AUTO_STRV struct strv names = strv_split(built, " ");
    FOR_EACH (name, names) {
        long number = strtol(*name + strcspn(*name, DIGITS), NULL, 10);
        if (number > capability)
            continue;
        if (starts_with(*name, "compute_")) {
            status = STATUS_WARN;
            effect = "; its kernels will be compiled at first use";
        } else if (number / 10 == capability / 10) {
            PASS(findings, SOFTWARE_ARCH, "torch has kernels for sm_%d", capability);
            return;
        }
    }
    finding_list_gpu(finding_note(findings, FIND_SOFTWARE_ARCH, status,
                                  "install a torch whose CUDA version supports this GPU",
                                  "the GPU is sm_%d, but torch was built for %s%s", capability,
                                  built, effect),
                     gpu);
}

bool check_torch_lacks_cuda(const struct libraries *libraries)
{
    return *libraries->torch_version && !*libraries->cuda_version;
}

static void check_torch(struct findings *findings, const struct facts *facts)
{
    const struct libraries *found = facts->libraries;
    struct torch_facts torch = facts->torch;
    AUTO_FREE char *which = xformat("torch %s at %s", found->torch_version, found->torch);
    if (check_torch_lacks_cuda(found))
        WARN(findings, SOFTWARE_TORCH, INSTALL_TORCH, "%s was built without CUDA", which);
    else if (!torch.nccl && !*torch.error && !*torch.problem)
        WARN(findings, SOFTWARE_TORCH, INSTALL_TORCH, "%s was built without NCCL", which);
    PASS(findings, SOFTWARE_TORCH, "%s, for CUDA %s", which,
         text_or(found->cuda_version, "of an unknown version"));
    if (check_shadow(findings, facts))
        SKIP(findings, SOFTWARE_IMPORT, "see software.nccl-shadow");
    else if (*torch.error)
        FAULT(findings, SOFTWARE_IMPORT, INSTALL_TORCH, "import torch fails: %s", torch.error);
    else if (*torch.problem)
        WARN(findings, SOFTWARE_IMPORT,
             "python -c 'import torch'  # on a slow file system, raise --check-timeout",
             "import torch %s", torch.problem);
    else
        PASS(findings, SOFTWARE_IMPORT, "import torch works");
    FOR_EACH (gpu, *facts->gpus)
        if (*torch.architectures && (*gpu)->capability >= 0)
            check_architecture(findings, *gpu, torch.architectures);
    SKIP(findings, SOFTWARE_ARCH, "needs a GPU, and a CUDA build of torch");
}

void check_software(struct findings *findings, const struct facts *facts)
{
    const struct libraries *found = facts->libraries;
    struct software_facts software = facts->software;
    if (*software.problem) /* the helper did not answer, which is only a warning */
        software.cudart.problem = software.nccl.problem = software.problem;
    if (found->nccl_built_in && !software.nccl.is_named && !*software.problem) {
        PASS(findings, SOFTWARE_NCCL, "built into torch, so the all-reduce goes through PyTorch");
        PASS(findings, SOFTWARE_CUDART, "torch's own, for CUDA %s", found->cuda_version);
    } else {
        check_library(findings, FIND_SOFTWARE_CUDART, "--cudart-lib", "CUDA runtime",
                      show_cuda_version(software.cudart_version).text, software.cudart);
        check_library(findings, FIND_SOFTWARE_NCCL, "--nccl-lib", "NCCL", software.nccl_version,
                      software.nccl);
    }
    if (*found->python)
        PASS(findings, SOFTWARE_PYTHON, "Python %s at %s", found->python_version, found->python);
    else if (found->document)
        WARN(findings, SOFTWARE_PYTHON, "activate your environment, or give --python", "%s",
             found->problem);
    if (*found->torch)
        check_torch(findings, facts);
    else if (*found->python)
        WARN(findings, SOFTWARE_TORCH,
             "activate your environment, or give --python; --no-python checks NCCL alone",
             "%s has no torch", found->python);
    findings_skip(
        findings,
        "software.python software.torch software.import software.nccl-shadow software.arch",
        "needs a Python with torch");
}

/* Limits, PCI buses, InfiniBand and the host name */

static struct label show_limit(json_int_t bytes)
{
    return bytes < 0 ? (struct label){"unlimited"} : show_size((uint64_t)bytes);
}

static void check_limits(struct findings *findings, const struct facts *facts)
{
    const struct strv *known = &facts->host.machine;
    const char *shm = text_or(env_get(known->items, "shm-state"), "/dev/shm has no limit");
    AUTO_FREE char *more_shm = advice_fill(
        "[shm-full] remove what other jobs have left in /dev/shm; [shm-small] docker run "
        "--shm-size=1g  # in Kubernetes, mount an emptyDir with medium: Memory at /dev/shm",
        known);
    if (*more_shm)
        WARN(findings, HOST_SHM, more_shm, "%s; NCCL and DataLoader workers need more", shm);
    PASS(findings, HOST_SHM, "%s", shm);

    json_int_t locked = facts->host.memlock;
    bool rdma = facts->ports && facts->ports->count;
    AUTO_FREE char *more_locked = advice_fill(MEMLOCK_FIX, known);
    if (locked >= 0 && locked < (rdma ? LEAST_LOCKED_WITH_RDMA : LEAST_LOCKED))
        WARN(findings, HOST_MEMLOCK, more_locked,
             "only %s of memory may be locked, which is too little wherever NCCL uses RDMA",
             show_limit(locked).text);
    PASS(findings, HOST_MEMLOCK, "locked memory: %s", show_limit(locked).text);

    json_int_t files = facts->host.files; /* Linux always has this limit */
    AUTO_FREE char *more_files =
        advice_fill("[!files-capped] ulimit -n {files-possible}; [files-capped] have the "
                    "administrator raise the hard limit for nofile",
                    known);
    if (files < LEAST_FILES)
        WARN(findings, HOST_FILES, more_files, "only %lld files may be open", files);
    PASS(findings, HOST_FILES, "%lld files may be open", files);

    json_int_t stack = facts->host.stack;
    /* With no limit, glibc gives threads 2 MiB. */
    if (stack < 0 ? strverscmp(facts->software.nccl_version, "2.28") < 0 : stack < LEAST_STACK)
        WARN(findings, HOST_STACK, "ulimit -s 8192",
             "with a stack limit of %s, threads get small stacks, on which NCCL before 2.28 can "
             "crash",
             show_limit(stack).text);
    PASS(findings, HOST_STACK, "stack limit: %s", show_limit(stack).text);
}

/* GeForce cards have no P2P. Grace's GPUs need the IOMMU, and have no peer on PCIe. */
static bool may_use_p2p(const struct gpu_set *gpus)
{
    FOR_EACH (gpu, *gpus)
        FOR_EACH (peer, *gpus)
            if (peer < gpu && gpu_has_p2p_to(*gpu, *peer) && !(*gpu)->numa_node)
                return true;
    return false;
}

static void check_buses(struct findings *findings, const struct facts *facts)
{
    for (size_t i = 0; i < facts->host.bus_count; i++) {
        const struct gpu *gpu = facts->gpus->items[i];
        const struct pci_bus *bus = &facts->host.buses[i];
        if (!bus->found)
            continue;
        if (starts_with(bus->iommu, "DMA"))
            finding_list_gpu(
                WARN(findings, HOST_IOMMU, "on bare metal, boot with " IOMMU_OPTION,
                     "the IOMMU translates GPU traffic, which can slow or break transfers "
                     "between GPUs"),
                gpu);
        PASS(findings, HOST_IOMMU, "no IOMMU translates GPU traffic");
        FOR_EACH (bridge, bus->acs_bridges) {
            AUTO_FREE char *fix =
                xformat("sudo setpci -s %s ECAP_ACS+0x6.w=0000  # on bare metal only", *bridge);
            finding_list_gpu(
                WARN(findings, HOST_ACS, fix,
                     "ACS on a PCI switch sends transfers between GPUs through the CPU"),
                gpu);
        }
        if (bus->acs_read)
            PASS(findings, HOST_ACS, "no PCI switch above the GPUs redirects their traffic");
        SKIP(findings, HOST_ACS,
             "only root can read it; the all-reduce shows whether it causes a problem");
    }
}

/* NCCL ignores a port that is down, so that matters only if it was meant to be used. A dead RoCE
 * port looks like one that has no cable, as the second port of an adapter often has. */
static bool should_be_active(const struct rdma_port *port, const struct facts *facts)
{
    const char *list = nccl_settings_get(facts->settings, "NCCL_IB_HCA");
    AUTO_FREE char *adapter = copy_until(port->name.text, ":");
    if (*list != '^' && strstr(list, adapter))
        return true;
    if (same_text(port->layer.text, "InfiniBand") && !port->is_disabled)
        return true;
    int like = 0;
    int active = 0;
    FOR_EACH (other, *facts->ports) {
        if (same_text(other->kind.text, port->kind.text)) {
            like++;
            active += other->is_active;
        }
    }
    return active >= MOSTLY_ACTIVE * like;
}

static void check_ports(struct findings *findings, const struct facts *facts)
{
    const struct rdma_ports *ports = facts->ports;
    if (!ports) {
        SKIP(findings, HOST_INFINIBAND, "reading /sys/class/infiniband took too long");
        return;
    }
    AUTO_FREE struct sibling *rates = xcalloc(ports->count + 1, sizeof *rates);
    FOR_EACH (port, *ports)
        rates[port - ports->items] = (struct sibling){
            port->kind, .value = rdma_port_is_usable(port, facts->settings) ? port->rate : -1};
    siblings_judge(rates, ports->count, 1);
    FOR_EACH (port, *ports) {
        struct sibling rate = rates[port - ports->items];
        if (rate.value >= 0 && rate.value != rate.usual)
            WARN(findings, HOST_INFINIBAND,
                 "check the slower port's cable and its switch (ibstat); if it serves another "
                 "network, leave it out of NCCL_IB_HCA",
                 "port %s runs at %d Gb/s, and others of its model at %.0f Gb/s", port->name.text,
                 port->rate, rate.usual);
        if (!port->is_active && !rdma_port_excluded_by(port, facts->settings) &&
            should_be_active(port, facts))
            WARN(findings, HOST_INFINIBAND,
                 "check its cable, and the switch or subnet manager (ibstat); if it is unused, "
                 "leave it out of NCCL_IB_HCA",
                 "port %s is %s", port->name.text, port->state.text);
    }
    struct rdma_use use = rdma_ports_use(ports, facts->settings);
    if (use.count)
        PASS(findings, HOST_INFINIBAND, "%d active port%s, with %d Gb/s in all", use.count,
             plural((size_t)use.count), use.rate);
    else if (use.wanted)
        WARN(findings, HOST_INFINIBAND, RDMA_DEVICE_FIX,
             "an RDMA port is active, but NCCL cannot use it between nodes: " RDMA_NO_DEVICE);
    else if (*use.excluded_by.text)
        SKIP(findings, HOST_INFINIBAND, "%s excludes the active ports", use.excluded_by.text);
    else
        SKIP(findings, HOST_INFINIBAND, "no InfiniBand or RoCE port is in use");
}

/* NCCL tries multi-node NVLink only across nodes, so such a node passes its own all-reduce. */
static void check_imex(struct findings *findings, const struct facts *facts)
{
    if (nccl_settings_has(facts->settings, "NCCL_MNNVL_ENABLE", "0") ||
        nccl_settings_has(facts->settings, "NCCL_CUMEM_ENABLE", "0"))
        return;
    AUTO_FREE char *fix = advice_fill(IMEX_FIX, &facts->host.machine);
    FOR_EACH (gpu, *facts->gpus)
        if ((*gpu)->has_fabric_cluster && !env_get(facts->host.machine.items, "imex-channel"))
            WARN(findings, DRIVER_FABRIC, fix,
                 "NVLink joins these GPUs to other nodes, but there is no IMEX channel here, so "
                 "NCCL will fail with a second such node");
}

/* What keeps other nodes from reaching this one is no fault if there are none. */
static enum status unless_alone(const struct facts *facts)
{
    return facts->is_alone ? STATUS_PASS : STATUS_WARN;
}

void check_host(struct findings *findings, const struct facts *facts)
{
    /* gloo listens at the name's address, or else on loopback. Both work on one node, and on
     * several the launcher sets GLOO_SOCKET_IFNAME itself (see cluster.network). But a torchrun
     * with c10d makes the name its MASTER_ADDR, so it cannot start if the name does not resolve. */
    if (*facts->address.text)
        PASS(findings, HOST_NAME, "%s is %s", host_name(), facts->address.text);
    else
        finding_note(findings, FIND_HOST_NAME, unless_alone(facts),
                     "add the name to /etc/hosts, with this node's address or with 127.0.1.1",
                     "%s does not resolve: %s\ngpulaunch's own ranks do not need it, but torchrun "
                     "--standalone does, also under gpulaunch exec",
                     host_name(), facts->why_no_address);
    check_ports(findings, facts);
    if (!*facts->host.problem) {
        check_limits(findings, facts);
        check_imex(findings, facts);
    }
    if (may_use_p2p(facts->gpus))
        check_buses(findings, facts);
    findings_skip(
        findings, "host.",
        text_or(facts->host.problem, "needs two GPUs with P2P over PCIe that /sys shows"));
}

/* NCCL's variables and files, and CUDA_VISIBLE_DEVICES */

static bool is_virtual(const char *name)
{
    return is_one_of(name, "lo docker* br-* veth* virbr* cni* flannel* tun* tailscale*");
}

static struct label interface_fix(const struct facts *facts)
{
    FOR_EACH (name, facts->interfaces)
        if (!is_virtual(*name))
            return make_label("export NCCL_SOCKET_IFNAME='=%s'", *name);
    if (facts->predicted_interface)
        return make_label("bring up a real interface");
    if (!strv_has(&facts->interfaces, "lo"))
        return make_label("no interface is up; for one node: sudo ip link set lo up");
    return make_label("export NCCL_SOCKET_IFNAME='=lo'  # enough for one node");
}

static void check_interface(struct findings *findings, const struct facts *facts)
{
    const struct nccl_setting *setting = nccl_settings_find(facts->settings, "NCCL_SOCKET_IFNAME");
    AUTO_FREE char *origin =
        setting ? xformat("NCCL_SOCKET_IFNAME='%s', from %s", setting->value, setting->source)
                : xstrdup("NCCL's own choice");
    const char *confirmed = facts->software.interface;
    const char *chosen = text_or(confirmed, facts->predicted_interface);
    struct label fix = interface_fix(facts);
    if (*facts->software.bootstrap_problem || !chosen)
        FAULT(findings, SETTINGS_INTERFACE, fix.text, "NCCL finds no network interface with %s\n%s",
              origin, facts->software.bootstrap_problem);
    else if (is_virtual(chosen))
        finding_note(findings, FIND_SETTINGS_INTERFACE, unless_alone(facts), fix.text,
                     "%s (%s) is loopback or virtual, so other nodes cannot reach it", chosen,
                     origin);
    else
        PASS(findings, SETTINGS_INTERFACE, "%s (%s; %s)", chosen, origin,
             *confirmed ? "confirmed by the library" : "by NCCL's rules");
}

static void check_visible(struct findings *findings, const struct facts *facts)
{
    const char *value = env_get(facts->env, "CUDA_VISIBLE_DEVICES");
    AUTO_TEXT struct text dropped = {0};
    AUTO_GPU_SET struct gpu_set visible = visible_gpus(facts->inventory, facts->env, &dropped);
    AUTO_FREE char *working = visible_value(&visible);
    AUTO_FREE char *keep_these =
        xformat("export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=%s  # "
                "and add the other GPUs that you want",
                working);
    const char *fix = visible.count ? keep_these : "unset CUDA_VISIBLE_DEVICES";
    if (!value)
        PASS(findings, SETTINGS_VISIBLE, "CUDA_VISIBLE_DEVICES is not set");
    else if (facts->inventory->driver != DRIVER_READY)
        SKIP(findings, SETTINGS_VISIBLE,
             "CUDA_VISIBLE_DEVICES='%s' cannot be checked without a driver", value);
    else if (dropped.length)
        WARN(findings, SETTINGS_VISIBLE, fix, "CUDA_VISIBLE_DEVICES='%s': %s", value, dropped.data);
    else
        PASS(findings, SETTINGS_VISIBLE, "CUDA_VISIBLE_DEVICES='%s' shows %zu GPU%s", value,
             visible.count, plural(visible.count));
}

void check_settings(struct findings *findings, const struct facts *facts)
{
    FOR_EACH (setting, *facts->settings) {
        PASS(findings, SETTINGS_NCCL, "%s=%s, from %s", setting->name, setting->value,
             setting->source);
        if (nccl_name_is_known(setting->name) ||
            strv_has(&facts->software.names_in_library, setting->name))
            continue;
        AUTO_FREE char *fix = nccl_name_advice(setting);
        WARN(findings, SETTINGS_NAMES, fix, "NCCL does not read '%s', from %s", setting->name,
             setting->source);
    }
    if (!facts->settings->count)
        PASS(findings, SETTINGS_NCCL, "no NCCL_* setting is in use");
    bool is_old = strverscmp(facts->software.nccl_version, "2.30") < 0;
    FOR_ARRAY (misread, facts->settings->misreads, facts->settings->misread_count)
        if (is_old || !misread->only_old)
            WARN(findings, SETTINGS_NAMES, misread->fix, "%s", misread->problem);
    PASS(findings, SETTINGS_NAMES, "no name is misspelled");
    check_interface(findings, facts);
    check_visible(findings, facts);
}
