#include "rendezvous/slurm.h"

#include "base/parse.h"
#include "rendezvous/settings.h"

/* Below the kernel's own range, and 29400 and 29500. */
#define FIRST_PORT 20000
#define PORT_SLOTS 2333

static int number(char *const *env, const char *name)
{
    int value;
    const char *text = env_get(env, name);
    return text && parse_int(text, 0, INT_MAX, &value) ? value : -1;
}

static bool mentions(char *const *env, const char *name, const char *word)
{
    return env_get(env, name) && strstr(env_get(env, name), word);
}

/* Then a task cannot open the others' GPUs, so each must start its own ranks. */
static bool gpus_are_bound(char *const *env)
{
    if (mentions(env, "SLURM_GPU_BIND", "none") || mentions(env, "SLURM_TRES_BIND", "gpu:none"))
        return false;
    return env_get(env, "SLURM_GPUS_PER_TASK") || mentions(env, "SLURM_TRES_PER_TASK", "gpu") ||
           mentions(env, "SLURM_TRES_BIND", "per_task") ||
           mentions(env, "SLURM_GPU_BIND", "per_task");
}

#define LONGEST_NAME 255

static bool scan_number(const char **at, long *number, int *width)
{
    *width = (int)strspn(*at, "0123456789");
    *number = strtol(*at, NULL, 10);
    *at += *width;
    return *width > 0 && *width < 10;
}

/* Reads from after a "[" to after its "]". */
static bool scan_ranges(const char **at, size_t most, struct strv *numbers)
{
    do {
        long first;
        int width;
        if (!scan_number(at, &first, &width))
            return false;
        long last = first;
        if (**at == '-' && (++*at, !scan_number(at, &last, &(int){0})))
            return false;
        if (last < first || numbers->count + (size_t)(last - first) >= most || !**at)
            return false;
        for (long number = first; number <= last; number++)
            strv_addf(numbers, "%0*ld", width, number);
    } while (*(*at)++ == ',');
    return (*at)[-1] == ']';
}

static bool extend(struct strv *stems, const struct strv *endings, size_t most)
{
    AUTO_STRV struct strv old = *stems;
    *stems = (struct strv){0};
    if (old.count * endings->count > most)
        return false;
    for (size_t i = 0; i < old.count; i++) {
        for (size_t j = 0; j < endings->count; j++) {
            if (strlen(old.items[i]) + strlen(endings->items[j]) > LONGEST_NAME)
                return false;
            strv_addf(stems, "%s%s", old.items[i], endings->items[j]);
        }
    }
    return true;
}

static bool scan_item(const char **at, size_t most, struct strv *names)
{
    AUTO_STRV struct strv stems = {0};
    strv_add(&stems, "");
    while (**at && **at != ',') {
        AUTO_STRV struct strv endings = {0};
        size_t plain = strcspn(*at, ",[]");
        if (plain)
            strv_addf(&endings, "%.*s", (int)plain, *at);
        *at += plain;
        if (!plain && (*(*at)++ != '[' || !scan_ranges(at, most, &endings)))
            return false;
        if (!extend(&stems, &endings, most - names->count))
            return false;
    }
    for (size_t i = 0; i < stems.count; i++)
        if (*stems.items[i])
            strv_add(names, stems.items[i]);
    return true;
}

bool hostlist_expand(const char *list, size_t most, struct strv *names)
{
    for (; *list; list += *list == ',')
        if (!scan_item(&list, most, names))
            return false;
    return names->count > 0;
}

int slurm_read(struct slurm_step *step, char *const *env, pid_t pid, struct error *err)
{
    *step = (struct slurm_step){.launchers = number(env, "SLURM_STEP_NUM_NODES")};
    int job = number(env, "SLURM_JOB_ID");
    int part = number(env, "SLURM_STEP_ID"); /* a batch or interactive step's is out of range */
    int tasks = number(env, "SLURM_STEP_NUM_TASKS");
    const char *list = env_get(env, "SLURM_STEP_NODELIST");
    if (job < 0 || part < 0 || !list || env_get(env, "SLURM_PTY_PORT"))
        return 0;
    step->role = pid && number(env, "SLURM_TASK_PID") == pid ? SLURM_LAUNCHER : SLURM_WRAPPED;
    step->rank = number(env, "SLURM_PROCID");
    if (step->role == SLURM_WRAPPED)
        return 0;
    AUTO_STRV struct strv nodes = {0};
    if (!hostlist_expand(list, MAX_NODES, &nodes))
        return FAIL(err, EXIT_USAGE,
                    "SLURM_STEP_NODELIST='%.200s' is not a list of up to %d nodes; give --nnodes, "
                    "--node-rank and --master-addr",
                    list, MAX_NODES);
    bool bound = gpus_are_bound(env) && tasks > (int)nodes.count;
    step->launchers = bound ? tasks : (int)nodes.count;
    step->rank = number(env, bound ? "SLURM_PROCID" : "SLURM_NODEID");
    if (step->rank < 0 || step->rank >= step->launchers || step->launchers > MAX_NODES)
        return FAIL(
            err, EXIT_USAGE,
            "Slurm's variables give this task no valid node rank among %d launchers (at most %d); "
            "give --nnodes, --node-rank and --master-addr",
            step->launchers, MAX_NODES);
    step->crowded = !bound && tasks > step->launchers;
    if (!bound && number(env, "SLURM_LOCALID") > 0)
        step->role = SLURM_IDLE_TASK;
    snprintf(step->id.text, sizeof step->id.text, "%d.%d", job, part);
    snprintf(step->host, sizeof step->host, "%s", nodes.items[0]);
    step->port = FIRST_PORT + (SLURM_PORT_CHOICES * (int)((job + (97LL * part)) % PORT_SLOTS));
    return 0;
}

bool slurm_is_task(enum slurm_role role)
{
    return role == SLURM_LAUNCHER || role == SLURM_IDLE_TASK;
}
