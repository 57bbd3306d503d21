#include "health/gpus/nccl_settings.h"

#include "base/parse.h"

#define BLANKS " \t\r"
#define SEPARATORS ",;:^="
#define NAME_CHARACTERS LETTERS DIGITS "_"

/* Three changes already turn SHARP into SHM, and that advice would turn shared memory off. */
#define MOST_TYPOS 2

/* The variables that NCCL documents, or that cloud images commonly set. */
static const char nccl_names[] =
    "NCCL_ALGO NCCL_ALLOC_P2P_NET_LL_BUFFERS NCCL_BUFFSIZE NCCL_CGA_CLUSTER_SIZE NCCL_CHECK_MODE "
    "NCCL_CHECK_POINTERS NCCL_COLLNET_ENABLE NCCL_COLLNET_NODE_THRESHOLD NCCL_COMM_BLOCKING "
    "NCCL_COMM_ID NCCL_CONF_FILE NCCL_CROSS_NIC NCCL_CTA_POLICY NCCL_CUMEM_ENABLE "
    "NCCL_CUMEM_HOST_ENABLE NCCL_DEBUG NCCL_DEBUG_FILE NCCL_DEBUG_SUBSYS "
    "NCCL_DEBUG_TIMESTAMP_FORMAT NCCL_DEBUG_TIMESTAMP_LEVELS NCCL_DMABUF_ENABLE NCCL_ENV_PLUGIN "
    "NCCL_GRAPH_MIXING_SUPPORT NCCL_GRAPH_REGISTER NCCL_GRAPH_STREAM_ORDERING NCCL_HOSTID "
    "NCCL_IB_ADAPTIVE_ROUTING NCCL_IB_ADDR_FAMILY NCCL_IB_ADDR_RANGE NCCL_IB_AR_THRESHOLD "
    "NCCL_IB_DISABLE NCCL_IB_ECE_ENABLE NCCL_IB_FIFO_TC NCCL_IB_GID_INDEX NCCL_IB_HCA "
    "NCCL_IB_MERGE_NICS NCCL_IB_OOO_RQ NCCL_IB_PCI_RELAXED_ORDERING NCCL_IB_QPS_PER_CONNECTION "
    "NCCL_IB_RETRY_CNT NCCL_IB_RETURN_ASYNC_EVENTS NCCL_IB_ROCE_VERSION_NUM NCCL_IB_SL "
    "NCCL_IB_SPLIT_DATA_ON_QPS NCCL_IB_TC NCCL_IB_TIMEOUT NCCL_IGNORE_COLLNET_MISMATCH "
    "NCCL_IGNORE_CPU_AFFINITY NCCL_IGNORE_NET_MISMATCH NCCL_IPC_USE_ABSTRACT_SOCKET "
    "NCCL_LAUNCH_MODE NCCL_LAUNCH_ORDER_IMPLICIT NCCL_LAUNCH_RACE_FATAL NCCL_LEGACY_CUDA_REGISTER "
    "NCCL_LOCAL_REGISTER NCCL_MAX_CTAS NCCL_MAX_NCHANNELS NCCL_MAX_NRINGS NCCL_MEM_SYNC_DOMAIN "
    "NCCL_MIN_CTAS NCCL_MIN_NCHANNELS NCCL_MIN_NRINGS NCCL_MNNVL_CLIQUE_ID NCCL_MNNVL_ENABLE "
    "NCCL_MNNVL_UUID NCCL_MULTI_RANK_GPU_ENABLE NCCL_NET NCCL_NETDEVS_POLICY NCCL_NET_GDR_C2C "
    "NCCL_NET_GDR_LEVEL NCCL_NET_GDR_READ NCCL_NET_MERGE_POLICY NCCL_NET_PLUGIN "
    "NCCL_NET_SHARED_BUFFERS NCCL_NET_SHARED_COMMS NCCL_NSOCKS_PERTHREAD NCCL_NTHREADS "
    "NCCL_NVB_DISABLE NCCL_NVLS_CHUNKSIZE NCCL_NVLS_ENABLE NCCL_OOB_NET_ENABLE "
    "NCCL_OOB_NET_IFNAME NCCL_P2P_DIRECT_DISABLE NCCL_P2P_DISABLE NCCL_P2P_LEVEL "
    "NCCL_P2P_LL_THRESHOLD NCCL_P2P_NET_CHUNKSIZE NCCL_P2P_NVL_CHUNKSIZE NCCL_P2P_PCI_CHUNKSIZE "
    "NCCL_P2P_PXN_LEVEL NCCL_PROFILER_PLUGIN NCCL_PROTO NCCL_PXN_C2C NCCL_PXN_DISABLE "
    "NCCL_RAS_ADDR NCCL_RAS_ENABLE NCCL_RAS_TIMEOUT_FACTOR NCCL_RUNTIME_CONNECT "
    "NCCL_SET_STACK_SIZE NCCL_SET_THREAD_NAME NCCL_SHM_DISABLE NCCL_SOCKET_FAMILY "
    "NCCL_SOCKET_IFNAME NCCL_SOCKET_MAGIC NCCL_SOCKET_NTHREADS NCCL_SOCKET_POLL_TIMEOUT_MSEC "
    "NCCL_SOCKET_RETRY_CNT NCCL_SOCKET_RETRY_SLEEP_MSEC NCCL_SYM_GIN_KERNELS_ENABLE "
    "NCCL_TOPO_DUMP_FILE NCCL_TOPO_FILE NCCL_TUNER_PLUGIN NCCL_UID_STAGGER_RATE "
    "NCCL_UID_STAGGER_THRESHOLD NCCL_WIN_ENABLE";

/* These are read by older torch, or by network, tuner and profiler plug-ins. */
static const char names_of_others[] =
    "NCCL_ASYNC_ERROR_HANDLING* NCCL_BLOCKING_WAIT* NCCL_DESYNC_DEBUG* NCCL_DYNAMIC_CHUNK_SIZE* "
    "NCCL_FASTRAK_* NCCL_GPUDIRECTTCPX_* NCCL_IBEXT_* NCCL_INSPECTOR_* NCCL_MIN_ZCOPY_SIZE* "
    "NCCL_NET_PLUGIN_TELEMETRY_* NCCL_PLUGIN_* NCCL_PROFILE_* NCCL_PROFILER_CE_* NCCL_SHARP_* "
    "NCCL_SHIMNET_* NCCL_TUNER_CONFIG_* NCCL_UCX_* NCCL_USE_SNAP*";

/* Images and build tools set these. They say where NCCL is installed, and are no settings of it. */
static const char names_of_builds[] =
    "NCCL_HOME* NCCL_INCLUDE_DIR* NCCL_LIB_DIR* NCCL_ROOT* NCCL_VERSION*";

static const char windows_line_ending[] =
    "NCCL before 2.30 reads a Windows line ending as part of the value";

static const char *const dropped_names[][2] = {
    {"NCCL_TIMEOUT", "use gpulaunch --nccl-timeout"},
    {"NCCL_IB_GDR_LEVEL NCCL_IB_CUDA_SUPPORT", "see NCCL_NET_GDR_LEVEL, which has replaced it"},
    {"NCCL_CHECKS_DISABLE", "see NCCL_CHECK_POINTERS, which has replaced it"},
    {"NCCL_LL_THRESHOLD NCCL_TREE_THRESHOLD", "remove it: NCCL ignores it since 2.5"},
    {"NCCL_SINGLE_RING_THRESHOLD", "remove it: NCCL ignores it since 2.3"},
};

bool nccl_name_is_known(const char *name)
{
    return is_one_of(name, nccl_names) || is_one_of(name, names_of_others);
}

char *nccl_name_advice(const struct nccl_setting *setting)
{
    for (size_t i = 0; i < COUNT_OF(dropped_names); i++)
        if (is_one_of(setting->name, dropped_names[i][0]))
            return xformat("for %s, %s", setting->name, dropped_names[i][1]);
    AUTO_STRV struct strv names = strv_split(nccl_names, " ");
    for (size_t typos = 0; typos <= MOST_TYPOS; typos++)
        FOR_EACH (name, names)
            if (parse_distance(setting->name, *name) == typos)
                return xformat("for '%s', write %s=%s", setting->name, *name, setting->value);
    return xformat("unless a plug-in or your script reads '%s', remove it", setting->name);
}

/* `file` is NULL for the environment. */
static void add_entry(struct nccl_settings *settings, const char *entry, const char *file)
{
    const char *equals = strchr(entry, '=');
    if (!equals || is_one_of(entry, names_of_builds))
        return;
    AUTO_FREE char *name = copy_until(entry, "=");
    struct nccl_setting *setting = (struct nccl_setting *)nccl_settings_find(settings, name);
    if (!setting) {
        setting = APPEND(settings->items, settings->count);
        setting->name = xstrdup(name);
        setting->value = copy_until(equals + 1, "\r");
        setting->source = xstrdup(text_or(file, "the environment"));
        setting->in_environment = !file;
    }
    if (file && !strv_has(&setting->files, file))
        strv_add(&setting->files, file);
}

/* Returns the value without a comment, quotes, and spaces that NCCL would misread. */
static char *meant_value(const char *name, const char *value)
{
    size_t length = 0;
    while (value[length] && !(strchr(BLANKS, value[length]) && value[length + 1] == '#'))
        length++;
    AUTO_FREE char *uncommented = xstrndup(value, length);
    AUTO_FREE char *clean = parse_clean(uncommented);
    /* In a list, NCCL reads a space as part of a name. */
    bool list =
        strstr(name, "IFNAME") || strstr(name, "_HCA") || is_one_of(name, "NCCL_ALGO NCCL_PROTO");
    struct text meant = {0};
    for (const char *c = clean; *c; c++) {
        if (!list || !strchr(BLANKS, *c))
            text_add(&meant, c, 1);
        else if (meant.length && !strchr(SEPARATORS, meant.data[meant.length - 1]) &&
                 !strchr(SEPARATORS BLANKS, c[1]))
            text_add(&meant, ",", 1);
    }
    return text_take(&meant);
}

/* Returns why NCCL will misread the line, or NULL. `meant` gets what to write instead. */
static const char *review_line(const char *line, struct text *meant)
{
    AUTO_FREE char *clean = parse_clean(line);
    const char *equals = strchr(line, '=');
    if (!*clean || *clean == '#')
        return NULL;
    const char *start = text_or(after_prefix(clean, "export "), clean);
    start += strspn(start, BLANKS);
    size_t length = strspn(start, NAME_CHARACTERS);
    if (!equals || !length || start[length + strspn(start + length, BLANKS)] != '=')
        return "it is not NAME=VALUE, so it has no effect";
    AUTO_FREE char *name = xstrndup(start, length);
    const char *written = equals + 1;
    AUTO_FREE char *value = meant_value(name, written);
    const char *second = strstr(value, "NCCL_");
    if (second && second[strspn(second, NAME_CHARACTERS)] == '=') {
        text_printf(meant, "one setting, and the next on a new line");
        return "NCCL reads only one setting from a line";
    }
    text_printf(meant, "%s=%s", name, value);
    if (equals != line + length)
        return "NCCL reads everything before the = as the name, so it has no effect";
    /* NCCL reads a number with strtoll, which ignores spaces before it and anything after it. */
    bool is_same_number = *value && consists_of(value, "-" DIGITS) &&
                          starts_with(written + strspn(written, BLANKS), value);
    if (same_text(written, value) || is_same_number ||
        same_text(name, "NCCL_DEBUG_TIMESTAMP_FORMAT"))
        return NULL;
    if (same_text(after_prefix(written, value), "\r"))
        return windows_line_ending;
    return "NCCL reads quotes, spaces and comments as part of the value";
}

void nccl_settings_parse(struct nccl_settings *settings, const char *content, const char *source)
{
    AUTO_FREE char *lines = xstrdup(content);
    int number = 1;
    for (char *rest = lines, *line; (line = strsep(&rest, "\n")); number++) {
        /* NCCL ignores a comment, and a name with other characters. */
        if (line[strspn(line, NAME_CHARACTERS)] == '=' && *line != '=')
            add_entry(settings, line, source);
        AUTO_TEXT struct text meant = {0};
        const char *why = review_line(line, &meant);
        if (why)
            *APPEND(settings->misreads, settings->misread_count) = (struct nccl_misread){
                xformat("line %d of %s is '%.200s': %s", number, source, line, why),
                xformat("on line %d of %s, write %s", number, source,
                        text_or(meant.data, "NAME=VALUE, or put a # before it")),
                why == windows_line_ending};
    }
}

struct nccl_settings nccl_settings_read(char *const *env, char *(*read)(const char *path))
{
    struct nccl_settings settings = {0};
    for (char *const *entry = env; *entry; entry++)
        if (starts_with(*entry, "NCCL_"))
            add_entry(&settings, *entry, NULL);
    /* NCCL takes the home folder from HOME since 2.30; before, it asked the password database. */
    const char *chosen = env_get(env, "NCCL_CONF_FILE");
    const char *home = env_get(env, "HOME");
    AUTO_FREE char *own = home ? xformat("%s/.nccl.conf", home) : NULL;
    const char *const paths[] = {text_or(chosen, own), "/etc/nccl.conf"};
    FOR_ARRAY (candidate, paths, COUNT_OF(paths)) {
        AUTO_FREE char *content = *candidate ? read(*candidate) : NULL;
        if (content)
            nccl_settings_parse(&settings, content, *candidate);
    }
    return settings;
}

const struct nccl_setting *nccl_settings_find(const struct nccl_settings *settings,
                                              const char *name)
{
    FOR_EACH (setting, *settings)
        if (same_text(setting->name, name))
            return setting;
    return NULL;
}

const char *nccl_settings_get(const struct nccl_settings *settings, const char *name)
{
    const struct nccl_setting *setting = nccl_settings_find(settings, name);
    return setting ? setting->value : "";
}

bool nccl_settings_has(const struct nccl_settings *settings, const char *name, const char *value)
{
    return strcasecmp(nccl_settings_get(settings, name), value) == 0;
}

void nccl_settings_export(const struct nccl_settings *settings, struct strv *env)
{
    FOR_EACH (setting, *settings)
        env_set(env, setting->name, "%s", setting->value);
}

void nccl_settings_free(struct nccl_settings *settings)
{
    FOR_EACH (setting, *settings) {
        free(setting->name);
        free(setting->value);
        free(setting->source);
        strv_free(&setting->files);
    }
    FOR_ARRAY (misread, settings->misreads, settings->misread_count) {
        free(misread->problem);
        free(misread->fix);
    }
    free(settings->misreads);
    free(settings->items);
    *settings = (struct nccl_settings){0};
}
