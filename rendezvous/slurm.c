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

static int count_items(char *const *env, const char *name)
{
    AUTO_STRV struct strv items = strv_split(env_get(env, name) ? env_get(env, name) : "", ",");
    return (int)items.count;
}

/* Goes by the effect, since srun has many options that bind, and exports few of them. */
static bool is_bound(char *const *env)
{
    int own = count_items(env, "SLURM_STEP_GPUS");
    return own > 0 && own < number(env, "SLURM_GPUS_ON_NODE");
}

/* In a list such as "2(x3),1". Such a task shows no sign of a binding that those elsewhere have. */
static bool has_lone_task(char *const *env)
{
    const char *counts = env_get(env, "SLURM_STEP_TASKS_PER_NODE");
    AUTO_STRV struct strv items = strv_split(counts ? counts : "", ",");
    bool any = false;
    for (size_t i = 0; i < items.count; i++)
        any |= strtol(items.items[i], NULL, 10) == 1;
    return any;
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

/* A heterogeneous step sorts its list, but numbers SLURM_NODEID by component. So go by name. */
static void read_nodes(struct slurm_job *job, char *const *env)
{
    AUTO_STRV struct strv list = {0};
    AUTO_STRV struct strv names = {0};
    job->node = -1;
    job->step_nodes = 1;
    if (!hostlist_expand(env_get(env, "SLURM_STEP_NODELIST"), MAX_NODES, &list))
        return;
    const char *own = env_get(env, "SLURMD_NODENAME");
    int by_number = number(env, "SLURM_NODEID");
    for (size_t i = 0; i < list.count; i++) {
        if (i && strcmp(list.items[i], list.items[i - 1]) == 0) /* two components share it */
            continue;
        job->node = own && strcmp(own, list.items[i]) == 0 ? (int)names.count : job->node;
        strv_add(&names, list.items[i]);
    }
    job->step_nodes = (int)names.count;
    job->node = job->node < 0 && by_number < job->step_nodes ? by_number : job->node;
    snprintf(job->host, sizeof job->host, "%s", names.items[0]);
}

struct slurm_job slurm_read(char *const *env, bool in_step)
{
    int id = number(env, "SLURM_JOB_ID");
    int step = number(env, "SLURM_STEP_ID"); /* a batch or interactive step's is out of range */
    if (id < 0)
        return (struct slurm_job){0};
    struct slurm_job job = {.nodes = number(env, "SLURM_JOB_NUM_NODES"),
                            .cpus = number(env, "SLURM_CPUS_ON_NODE"),
                            .gpus = number(env, "SLURM_GPUS_ON_NODE")};
    job.nodes = job.nodes < 1 ? 1 : job.nodes;
    if (!in_step || step < 0 || !env_get(env, "SLURM_STEP_NODELIST"))
        return job;
    read_nodes(&job, env);
    job.nodes = job.nodes < job.step_nodes ? job.step_nodes : job.nodes;
    job.tasks = number(env, "SLURM_STEP_NUM_TASKS");
    job.tasks = job.tasks < job.step_nodes ? job.step_nodes : job.tasks;
    job.task = number(env, "SLURM_PROCID");
    job.first_on_node = number(env, "SLURM_LOCALID") <= 0;
    job.bound = job.tasks > job.step_nodes && is_bound(env);
    job.may_be_bound =
        job.tasks > job.step_nodes && (job.bound || env_get(env, "SLURMD_TRES_BIND") ||
                                       env_get(env, "SLURM_HET_SIZE") || has_lone_task(env));
    snprintf(job.id.text, sizeof job.id.text, "%d.%d", id, step);
    job.port = FIRST_PORT + (SLURM_PORT_CHOICES * (int)((id + (97LL * step)) % PORT_SLOTS));
    return job;
}
