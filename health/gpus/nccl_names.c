/* The variables that NCCL documents, or that cloud images commonly set. */
#include "base/parse.h"
#include "base/text.h"
#include "health/gpus/nccl_settings.h"

/* Three changes already turn SHARP into SHM, and that advice would turn shared memory off. */
#define MOST_TYPOS 2

/* clang-format off */
static const char *const names[] = {
    "NCCL_ALGO", "NCCL_ALLOC_P2P_NET_LL_BUFFERS", "NCCL_BUFFSIZE", "NCCL_CGA_CLUSTER_SIZE",
    "NCCL_CHECK_MODE", "NCCL_CHECK_POINTERS", "NCCL_COLLNET_ENABLE", "NCCL_COLLNET_NODE_THRESHOLD",
    "NCCL_COMM_BLOCKING", "NCCL_COMM_ID", "NCCL_CONF_FILE", "NCCL_CROSS_NIC", "NCCL_CTA_POLICY",
    "NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_DEBUG", "NCCL_DEBUG_FILE",
    "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_TIMESTAMP_FORMAT", "NCCL_DEBUG_TIMESTAMP_LEVELS",
    "NCCL_DMABUF_ENABLE", "NCCL_ENV_PLUGIN", "NCCL_GRAPH_MIXING_SUPPORT", "NCCL_GRAPH_REGISTER",
    "NCCL_GRAPH_STREAM_ORDERING", "NCCL_HOSTID", "NCCL_IB_ADAPTIVE_ROUTING", "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_ADDR_RANGE", "NCCL_IB_AR_THRESHOLD", "NCCL_IB_DISABLE", "NCCL_IB_ECE_ENABLE",
    "NCCL_IB_FIFO_TC", "NCCL_IB_GID_INDEX", "NCCL_IB_HCA", "NCCL_IB_MERGE_NICS", "NCCL_IB_OOO_RQ",
    "NCCL_IB_PCI_RELAXED_ORDERING", "NCCL_IB_QPS_PER_CONNECTION", "NCCL_IB_RETRY_CNT",
    "NCCL_IB_RETURN_ASYNC_EVENTS", "NCCL_IB_ROCE_VERSION_NUM", "NCCL_IB_SL",
    "NCCL_IB_SPLIT_DATA_ON_QPS", "NCCL_IB_TC", "NCCL_IB_TIMEOUT", "NCCL_IGNORE_COLLNET_MISMATCH",
    "NCCL_IGNORE_CPU_AFFINITY", "NCCL_IGNORE_NET_MISMATCH", "NCCL_IPC_USE_ABSTRACT_SOCKET",
    "NCCL_LAUNCH_MODE", "NCCL_LAUNCH_ORDER_IMPLICIT", "NCCL_LAUNCH_RACE_FATAL",
    "NCCL_LEGACY_CUDA_REGISTER", "NCCL_LOCAL_REGISTER", "NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS",
    "NCCL_MAX_NRINGS", "NCCL_MEM_SYNC_DOMAIN", "NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS",
    "NCCL_MIN_NRINGS", "NCCL_MNNVL_CLIQUE_ID", "NCCL_MNNVL_ENABLE", "NCCL_MNNVL_UUID",
    "NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_NET", "NCCL_NETDEVS_POLICY", "NCCL_NET_GDR_C2C",
    "NCCL_NET_GDR_LEVEL", "NCCL_NET_GDR_READ", "NCCL_NET_MERGE_POLICY", "NCCL_NET_PLUGIN",
    "NCCL_NET_SHARED_BUFFERS", "NCCL_NET_SHARED_COMMS", "NCCL_NSOCKS_PERTHREAD", "NCCL_NTHREADS",
    "NCCL_NVB_DISABLE", "NCCL_NVLS_CHUNKSIZE", "NCCL_NVLS_ENABLE", "NCCL_OOB_NET_ENABLE",
    "NCCL_OOB_NET_IFNAME", "NCCL_P2P_DIRECT_DISABLE", "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL",
    "NCCL_P2P_LL_THRESHOLD", "NCCL_P2P_NET_CHUNKSIZE", "NCCL_P2P_NVL_CHUNKSIZE",
    "NCCL_P2P_PCI_CHUNKSIZE", "NCCL_P2P_PXN_LEVEL", "NCCL_PROFILER_PLUGIN", "NCCL_PROTO",
    "NCCL_PXN_C2C", "NCCL_PXN_DISABLE", "NCCL_RAS_ADDR", "NCCL_RAS_ENABLE",
    "NCCL_RAS_TIMEOUT_FACTOR", "NCCL_RUNTIME_CONNECT", "NCCL_SET_STACK_SIZE",
    "NCCL_SET_THREAD_NAME", "NCCL_SHM_DISABLE", "NCCL_SOCKET_FAMILY", "NCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_MAGIC", "NCCL_SOCKET_NTHREADS", "NCCL_SOCKET_POLL_TIMEOUT_MSEC",
    "NCCL_SOCKET_RETRY_CNT", "NCCL_SOCKET_RETRY_SLEEP_MSEC", "NCCL_SYM_GIN_KERNELS_ENABLE",
    "NCCL_TOPO_DUMP_FILE", "NCCL_TOPO_FILE", "NCCL_TUNER_PLUGIN", "NCCL_UID_STAGGER_RATE",
    "NCCL_UID_STAGGER_THRESHOLD", "NCCL_WIN_ENABLE",
};

/* Read by older torch, by network, tuner and profiler plug-ins, or set by images and build tools. */
static const char *const prefixes_of_others[] = {
    "NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG",
    "NCCL_DYNAMIC_CHUNK_SIZE", "NCCL_FASTRAK_", "NCCL_GPUDIRECTTCPX_", "NCCL_IBEXT_",
    "NCCL_INSPECTOR_", "NCCL_MIN_ZCOPY_SIZE", "NCCL_NET_PLUGIN_TELEMETRY_", "NCCL_PLUGIN_",
    "NCCL_PROFILE_", "NCCL_PROFILER_CE_", "NCCL_SHARP_", "NCCL_SHIMNET_", "NCCL_TUNER_CONFIG_",
    "NCCL_UCX_", "NCCL_USE_SNAP",
    "NCCL_HOME", "NCCL_INCLUDE_DIR", "NCCL_LIB_DIR", "NCCL_ROOT", "NCCL_VERSION",
};
/* clang-format on */

static const char *const known_advice[][2] = {
    {"NCCL_TIMEOUT", "use gpulaunch --nccl-timeout"},
    {"NCCL_IB_GDR_LEVEL", "see NCCL_NET_GDR_LEVEL, which has replaced it"},
    {"NCCL_IB_CUDA_SUPPORT", "see NCCL_NET_GDR_LEVEL, which has replaced it"},
    {"NCCL_CHECKS_DISABLE", "see NCCL_CHECK_POINTERS, which has replaced it"},
    {"NCCL_LL_THRESHOLD", "remove it: NCCL ignores it since 2.5"},
    {"NCCL_TREE_THRESHOLD", "remove it: NCCL ignores it since 2.5"},
    {"NCCL_SINGLE_RING_THRESHOLD", "remove it: NCCL ignores it since 2.3"},
};

bool nccl_name_is_known(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(prefixes_of_others); i++)
        if (starts_with(name, prefixes_of_others[i]))
            return true;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

char *nccl_name_advice(const struct nccl_setting *setting)
{
    for (size_t i = 0; i < COUNT_OF(known_advice); i++)
        if (strcmp(setting->name, known_advice[i][0]) == 0)
            return xformat("for %s, %s", setting->name, known_advice[i][1]);
    for (size_t typos = 0; typos <= MOST_TYPOS; typos++)
        for (size_t i = 0; i < COUNT_OF(names); i++)
            if (parse_distance(setting->name, names[i]) == typos)
                return xformat("for '%s', write %s=%s", setting->name, names[i], setting->value);
    return xformat("unless a plug-in or your script reads '%s', remove it", setting->name);
}
