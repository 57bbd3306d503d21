/* Works out where the job's nodes meet, and which of them this one is. It reads the rendezvous
 * options as torchrun does, and takes from Slurm what they leave out. It warns if the job is not
 * what Slurm has allocated. */
#include "base/file.h"
#include "base/proc.h"
#include "launcher/config/config.h"
#include "rendezvous/net.h"

#include <iconv.h>

/* torchrun's defaults. Times are in seconds. */
enum {
    STATIC_PORT = 29500,
    C10D_PORT = 29400,
    STATIC_JOIN_TIMEOUT = 900,
    C10D_JOIN_TIMEOUT = 600,
    LAST_CALL_TIMEOUT = 30,
    KEEP_ALIVE_INTERVAL = 5,
    KEEP_ALIVE_ATTEMPTS = 3,
};

/* Our own limits. */
enum {
    LINK_TIMEOUT = 300,
    SHORTEST_SILENCE = 1, /* a link needs time for its keep-alive messages */
    LONGEST_SILENCE = 1000000000,
    LONGEST_SECRET = 4096, /* bytes */
};

/* What config_read_nodes is working on, and its parts. */
static struct config *config;
static struct node_options *given;
static struct meeting_config *meeting;
static const struct slurm_job *slurm;
static struct rdzv_settings *rdzv;

#define REJECT(...) config_reject(config, __VA_ARGS__)

/* Slurm */

/* As in `timeout 1h gpulaunch train.py`: our command line is the end of the wrapper's. */
static bool ends_in(struct strv words, struct strv ours)
{
    if (words.count < ours.count || !ours.count)
        return false;
    char *const *tail = words.items + words.count - ours.count;
    for (size_t i = 1; i < ours.count; i++)
        if (!same_text(tail[i], ours.items[i]))
            return false;
    return same_text(path_name(*tail), path_name(*ours.items));
}

/* Returns no words if the process is gone or hidden. */
static struct strv command_line(pid_t pid)
{
    struct proc proc;
    return proc_read(pid, &proc) ? proc_words(&proc) : strv_copy(NULL);
}

/* Finds the task that slurmstepd started, among this process and its ancestors. Returns whether
 * that task runs nothing but us. Any other program may start several jobs. */
static bool find_task(void)
{
    int task;
    if (!parse_int(env_get(config->env, "SLURM_TASK_PID"), 1, INT_MAX, &task))
        return false;
    if (task == getpid()) {
        meeting->slurmstepd = getppid();
        return true;
    }
    AUTO_STRV struct strv ours = command_line(getpid());
    bool runs_only_us = true;
    struct proc proc;
    for (pid_t pid = getppid(); pid > 0 && proc_read(pid, &proc); pid = proc.parent) {
        AUTO_STRV struct strv words = proc_words(&proc);
        /* These replace their command line with a title, and run one command. */
        bool is_container = words.count && is_one_of(*words.items, "Apptainer* Singularity*");
        /* The outermost process decides, since `conda run` puts a shell script below itself. */
        if (!is_container)
            runs_only_us = ends_in(words, ours);
        if (pid == task) {
            meeting->slurmstepd = proc.parent;
            return runs_only_us;
        }
    }
    return false;
}

/* The shell of srun --pty. The variable alone is inherited by the steps that start from there. */
static bool is_interactive(void)
{
    if (!env_get(config->env, "SLURM_PTY_PORT"))
        return false;
    AUTO_CLOSE int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return terminal >= 0;
}

/* A batch script inherits the variables of the step from which it was submitted. With hidepid,
 * slurmstepd's title is hidden, but such a cluster has cgroups. */
static bool is_batch_script(void)
{
    AUTO_STRV struct strv title = command_line(meeting->slurmstepd);
    if (title.count)
        return strstr(*title.items, ".batch");
    AUTO_FREE char *cgroup = file_read("/proc/self/cgroup");
    return strstr(or_empty(cgroup), "/step_batch");
}

/* Returns the first option that keeps --scheduler auto from using Slurm, or NULL. */
static const char *option_that_places_nodes(void)
{
    for (int id = 0; id < OPTION_COUNT; id++)
        if ((option_specs[id].flags & PLACES_NODES) && config->options->values[id])
            return config->options->sources[id].text;
    return NULL;
}

/* Makes srun's step the default of the rendezvous settings. */
static void follow_slurm(void)
{
    meeting->role = SLURM_LAUNCHER;
    if (!slurm->nodes)
        REJECT(OPT_SCHEDULER,
               "SLURM_JOB_ID is not set; start gpulaunch with srun, and do not give a "
               "container --cleanenv or --containall");
    if (given->standalone || !config_is_valid(config))
        return;
    if (!slurm->tasks) {
        if (slurm->nodes > 1 && !given->count)
            REJECT(OPT_SCHEDULER,
                   "the allocation has %d nodes, but gpulaunch runs only on this one; write "
                   "srun before the command",
                   slurm->nodes);
        return;
    }
    int count;
    if (given->rank < 0 && parse_int(given->count, 1, INT_MAX, &count) &&
        count == slurm->step_nodes)
        given->count = NULL; /* --nnodes only repeats Slurm's count */
    bool by_hand = has_text(given->count) || given->rank >= 0;
    if (slurm->may_be_bound && !by_hand && !config->dry_run)
        meeting->role = SLURM_UNDECIDED;
    if (slurm->bound || meeting->role == SLURM_UNDECIDED) { /* each task is a launcher */
        rdzv->most = slurm->tasks;
        rdzv->node_rank = slurm->task;
    } else {
        rdzv->most = slurm->step_nodes;
        rdzv->node_rank = slurm->node;
        if (!slurm->first_on_node && given->rank < 0)
            meeting->role = SLURM_IDLE_TASK;
    }
    if (slurm->step_nodes > 1)
        rdzv->host = slurm->host;
    rdzv->port = slurm->port;
    rdzv->run_id = slurm->id.text;
    bool has_place = slurm->node >= 0 && rdzv->node_rank >= 0 && rdzv->node_rank < rdzv->most;
    if (!has_place || rdzv->most > MAX_NODES)
        error_set(config->error, EXIT_USAGE,
                  "Slurm's variables give this task no place among at most %d launchers "
                  "(SLURM_STEP_NODELIST='%.200s'); give --scheduler none, --nnodes, --node-rank "
                  "and --master-addr",
                  MAX_NODES, env_get(config->env, "SLURM_STEP_NODELIST"));
}

/* torchrun's options */

static void settle_count(void)
{
    const char *count = given->count;
    rdzv->least = rdzv->most;
    if (!count)
        return;
    AUTO_FREE char *least = copy_until(count, ":");
    const char *colon = strchr(count, ':');
    if (!parse_int(least, 1, INT_MAX, &rdzv->least) ||
        !parse_int(colon ? colon + 1 : least, rdzv->least, INT_MAX, &rdzv->most))
        REJECT(OPT_NNODES, "give a number of nodes, or MIN:MAX with 0 < MIN <= MAX");
    else if (given->standalone && rdzv->least > 1)
        REJECT(OPT_NNODES, "--standalone means one node; leave out one of the two");
    else if (given->standalone)
        rdzv->most = 1;
    else if (rdzv->most > MAX_NODES)
        REJECT(OPT_NNODES, "a job has at most %d nodes", MAX_NODES);
    if (rdzv->is_static && rdzv->least < rdzv->most && config_is_valid(config)) {
        say_warning("--nnodes %s: a static job waits for all %d, as under torchrun; an elastic one "
                    "needs --rdzv-backend c10d",
                    count, rdzv->most);
        rdzv->least = rdzv->most;
    }
}

static void settle_node_rank(void)
{
    if (given->rank >= 0)
        rdzv->node_rank = given->rank;
    else if (rdzv->is_static && rdzv->node_rank < 0)
        rdzv->node_rank = 0;
    if (rdzv->node_rank < rdzv->most)
        return;
    if (!rdzv->is_static)
        rdzv->node_rank = -1; /* torchrun ignores it with c10d */
    else if (given->rank < 0)
        REJECT(OPT_NNODES,
               "srun has started more launchers; leave out --nnodes, or give srun as many nodes");
    else if (rdzv->most == 1)
        REJECT(OPT_NODE_RANK,
               "a job on one node has only node 0; for several, give --nnodes and --master-addr");
    else
        REJECT(OPT_NODE_RANK, "the nodes are 0 to %d; see --nnodes", rdzv->most - 1);
}

static void settle_address(void)
{
    enum option_id port_option = OPT_MASTER_ADDR;
    int port = given->master.port;
    if (given->endpoint.port >= 0 || (given->endpoint.host && !rdzv->is_static)) {
        port_option = OPT_RDZV_ENDPOINT;
        port = given->endpoint.port;
    } else if (given->master_port >= 0) {
        port_option = OPT_MASTER_PORT;
        port = given->master_port;
    }
    if (rdzv->most > 1 && port == 0)
        REJECT(port_option, "port 0 is not allowed with several nodes; give a fixed port");
    if (port >= 0)
        rdzv->port = port;
    else if (rdzv->port) /* from Slurm */
        rdzv->port_choices = SLURM_PORT_CHOICES;
    else
        rdzv->port = rdzv->is_static ? STATIC_PORT : C10D_PORT;

    const char *host = text_or(given->endpoint.host, given->master.host);
    const char *local = given->local.host;
    bool follows_step = rdzv->run_id;
    rdzv->host = text_or(host, rdzv->host);
    if (!rdzv->is_static)
        rdzv->local_addr = local;
    rdzv->run_id = given->id ? given->id : text_or(rdzv->run_id, "none");
    if (!given->standalone)
        meeting->run_id = rdzv->run_id;
    if (!rdzv->is_static || rdzv->most > 1) {
        meeting->address = local;
    } else if (given->endpoint.host || port >= 0) {
        meeting->address = host;
        meeting->port = MAX(port, 0);
    } else { /* torchrun treats this as --standalone */
        meeting->address = text_or(local, host);
        meeting->address_is_hint = !local;
        if (!follows_step)
            meeting->run_id = NULL;
    }
}

/* --rdzv-conf */

#define SETTINGS                                                                                   \
    "is_host store_type join_timeout timeout read_timeout last_call_timeout keep_alive_interval "  \
    "keep_alive_max_attempt link_timeout close_timeout heartbeat_timeout"

static void check_setting(const char *key, const char *value)
{
    if (same_text(key, "is_host")) {
        bool is_host = strcasecmp(value, "t") == 0;
        if (!is_one_of(value, "t T f F") && !parse_bool(value, &is_host))
            REJECT(OPT_RDZV_CONF, "is_host takes 1 or 0");
        rdzv->is_host = is_host;
    } else if (same_text(key, "store_type")) {
        if (strcasecmp(value, "tcp") != 0)
            REJECT(OPT_RDZV_CONF,
                   "the nodes meet over TCP only; leave out store_type, and give HOST:PORT");
    } else if (is_one_of(key, SETTINGS)) {
        bool may_be_zero = is_one_of(key, "last_call_timeout close_timeout heartbeat_timeout");
        double number;
        if (!parse_duration(value, &number) || (number == 0 && !may_be_zero))
            REJECT(OPT_RDZV_CONF, "%s takes a number above 0; a time may have a unit", key);
    } else if (!is_one_of(key, "rank use_libuv")) {
        say_warning("--rdzv-conf: unknown setting '%s', ignored; the settings are: " SETTINGS, key);
    }
}

/* `settings` has KEY=VALUE items. */
static double setting(struct strv settings, const char *key, double number)
{
    parse_duration(env_get(settings.items, key), &number);
    return number;
}

/* On one node, only the form of the settings is checked. */
static void read_settings(void)
{
    AUTO_STRV struct strv items = strv_split(given->settings, ",");
    AUTO_STRV struct strv settings = {0};
    FOR_EACH (item, items) {
        char *rest = *item + strspn(*item, " ");
        const char *name = strsep(&rest, "=");
        if (!*name || !has_text(rest)) {
            REJECT(OPT_RDZV_CONF, "write KEY=VALUE,KEY=VALUE");
        } else if (rdzv->most > 1) {
            AUTO_FREE char *key = parse_clean(name);
            AUTO_FREE char *value = parse_clean(rest);
            check_setting(key, value);
            env_set(&settings, key, "%s", value);
        }
    }
    double usual = C10D_JOIN_TIMEOUT;
    if (rdzv->is_static)
        usual = setting(settings, "timeout", STATIC_JOIN_TIMEOUT);
    rdzv->join_timeout = setting(settings, "join_timeout", usual);
    rdzv->dial_timeout =
        setting(settings, "join_timeout", setting(settings, "read_timeout", usual));
    /* A c10d node connects only when it has its GPUs, which may be hours after another has. */
    bool has_timeout =
        env_get(settings.items, "join_timeout") || env_get(settings.items, "read_timeout");
    if (!rdzv->is_static && !has_timeout)
        rdzv->wait_for_gpus = fmax(config->sharing.wait, 0);
    rdzv->dial_timeout += rdzv->wait_for_gpus;
    rdzv->last_call = setting(settings, "last_call_timeout", LAST_CALL_TIMEOUT);
    rdzv->link_timeout = setting(settings, "link_timeout", LINK_TIMEOUT);
    double silence = setting(settings, "keep_alive_interval", KEEP_ALIVE_INTERVAL) *
                     setting(settings, "keep_alive_max_attempt", KEEP_ALIVE_ATTEMPTS);
    rdzv->silence = fmax(SHORTEST_SILENCE, fmin(LONGEST_SILENCE, silence));
}

/* The secret that authenticates the nodes */

/* Removes white space at both ends, and the byte-order mark and line endings of an editor. */
static char *trimmed(const char *text)
{
    static const char blanks[] = " \t\n\v\f\r";
    if (starts_with(text, "\xef\xbb\xbf"))
        text += 3;
    struct text secret = {0};
    for (text += strspn(text, blanks); text[strspn(text, blanks)]; text++)
        if (!starts_with(text, "\r\n"))
            text_add(&secret, text, 1);
    return text_take(&secret);
}

/* PowerShell's > and Notepad's "Unicode" write UTF-16, with a byte-order mark. Returns the new
 * length, or SIZE_MAX if the text is not valid. */
static size_t from_utf16(char *bytes, size_t length, size_t room)
{
    AUTO_FREE char *copy = memcpy(xcalloc(length, 1), bytes, length);

    char *out = bytes;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return length;
    bool whole = iconv(converter, &(char *){copy}, &length, &out, &room) != SIZE_MAX;
    iconv_close(converter);
    *out = '\0';
    return whole ? (size_t)(out - bytes) : SIZE_MAX;
}

static char *read_secret_file(void)
{
    char bytes[(2 * LONGEST_SECRET) + 4] = "";
    FILE *file = fopen(or_empty(given->secret_file), "re");
    size_t length = file ? fread(bytes, 1, sizeof bytes - 1, file) : 0;
    const char *problem = !file || ferror(file) ? strerror(errno) : NULL;
    if (file)
        fclose(file);
    if (is_one_of(bytes, "\xff\xfe* \xfe\xff*"))
        length = from_utf16(bytes, length, sizeof bytes - 1);
    char *secret = trimmed(bytes);
    bool is_text = length <= LONGEST_SECRET && strlen(bytes) >= length && *secret;
    if (problem || !is_text)
        REJECT(OPT_SECRET_FILE,
               "%s; make one with: (umask 077; head -c 32 /dev/urandom | base64 >FILE)",
               text_or(problem, "it must contain text of 1 to 4096 bytes"));
    return secret;
}

static const char *read_secret(void)
{
    if (config->options->values[OPT_SECRET_FILE])
        return config_keep(config, read_secret_file());
    const char *inherited = env_get(config->env, SECRET_VARIABLE);
    if (!inherited)
        return NULL;
    const char *secret = config_keep(config, trimmed(inherited));
    /* Probably a failed `$(cat FILE)`. The user must know that the job is not protected. */
    if (!*secret && config_is_valid(config))
        say_warning(SECRET_VARIABLE " is empty, so nodes are not authenticated");
    return text_or(secret, NULL);
}

/* Warnings where the job is not what was allocated */

#define IF_MEANT "; if that is meant, give --scheduler none"

static void warn_of_separate_jobs(bool is_direct)
{
    const char *option = option_that_places_nodes();
    struct label why = {"it runs as torchrun"};
    if (option)
        why = make_label("%s was given", option);
    else if (!is_direct)
        why = make_label("srun did not start gpulaunch directly");
    say_warning("each of srun's %d tasks starts a separate job, since %s; for one job, add "
                "--scheduler slurm, and leave out --standalone and --nnodes" IF_MEANT,
                slurm->tasks, why.text);
}

static void warn_in_step(bool is_direct)
{
    int tasks = slurm->tasks;
    bool shares_nodes = tasks > slurm->step_nodes;
    bool follows_step = meeting->role && !given->standalone;
    bool has_idle_tasks = !slurm->bound && meeting->role && given->rank < 0;
    if (rdzv->most == 1 && tasks > 1 && !follows_step)
        warn_of_separate_jobs(is_direct);
    else if (shares_nodes && has_idle_tasks)
        say_warning(IDLE_TASKS);
    else if (shares_nodes && (!slurm->bound || rdzv->most < tasks))
        say_warning("srun has started more tasks than nodes, so a node has several launchers of "
                    "this job; give srun --ntasks-per-node=1" IF_MEANT);
    else if ((rdzv->most > 1 && rdzv->most < tasks) || rdzv->least > MAX(tasks, slurm->nodes))
        say_warning(
            "srun has started %d launcher%s, but the job takes %d; correct --nnodes" IF_MEANT,
            tasks, plural((size_t)tasks), rdzv->most);
}

/* Only the first process warns. MPICH and Intel MPI use PMI's variables. */
static void warn_under_mpirun(char *const *env)
{
    const char *size = text_or(env_get(env, "OMPI_COMM_WORLD_SIZE"), env_get(env, "PMI_SIZE"));
    const char *rank = text_or(env_get(env, "OMPI_COMM_WORLD_RANK"), env_get(env, "PMI_RANK"));
    int count;
    if (same_text(rank, "0") && parse_int(size, 2, INT_MAX, &count))
        say_warning("each of mpirun's %d processes starts a separate job; for one job, start "
                    "gpulaunch once on each node, with --gpus or --nproc-per-node for its "
                    "ranks, and --nnodes if there are several" IF_MEANT,
                    count);
}

static void warn(bool is_direct)
{
    /* Inside another job, the outer launcher has warned already. */
    if (same_text(given->scheduler, "none") || env_get(config->env, "GPULAUNCH_JOB_ID"))
        return;
    if (rdzv->most == 1 && slurm->tasks <= 1) /* srun's tasks can have PMI's variables too */
        warn_under_mpirun(config->env);
    /* torchrun's defaults suit only node 0, and nodes on one machine. */
    bool by_hand = rdzv->most > 1 && rdzv->is_static && !meeting->role && !config->is_host_node;
    if (by_hand && given->rank < 0 && given->endpoint.host)
        say("without --node-rank this is node 0; with --rdzv-backend c10d the nodes need no ranks");
    if (by_hand && given->rank > 0 && !given->endpoint.host && !given->master.host)
        say("node 0 is expected at 127.0.0.1; if it is another machine, give --master-addr");
    if (!slurm->nodes)
        return;
    if (slurm->tasks) {
        if (slurm->task <= 0 && meeting->role != SLURM_UNDECIDED)
            warn_in_step(is_direct);
    } else if (rdzv->least > 1) {
        say_warning("the job takes %d nodes, but without srun, Slurm runs this command on one node "
                    "only; write srun before it" IF_MEANT,
                    rdzv->least);
    } else if (slurm->nodes > 1) {
        say_warning("the allocation has %d nodes, but this job uses only one; for all, write srun "
                    "before the command, and leave out the options for nodes" IF_MEANT,
                    slurm->nodes);
    }
    bool all_are_here = slurm->step_nodes == 1 && slurm->tasks >= rdzv->least;
    bool spans_nodes = slurm->nodes > 1 && rdzv->most > 1 && !all_are_here;
    union address address = address_parse(rdzv->host);
    bool is_local = strcasecmp(rdzv->host, "localhost") == 0 ||
                    (address.any.sa_family && !address_is_public(&address));
    if (spans_nodes && is_local)
        say_warning("the rendezvous address is %s, which is a local address, so Slurm's %d nodes "
                    "cannot reach each other; give the first node's name, or leave out all "
                    "rendezvous options",
                    rdzv->host, slurm->nodes);
}

void config_read_nodes(struct config *unsettled)
{
    config = unsettled;
    given = &config->nodes;
    meeting = &config->meeting;
    slurm = &meeting->slurm;
    rdzv = &meeting->rdzv;
    rdzv->once = config->command_id == COMMAND_CHECK;
    rdzv->purpose = rdzv->once ? "check" : "launch";
    rdzv->max_restarts = config->max_restarts;
    rdzv->notifies = config->notify;
    if (!command_specs[config->command_id].uses_gpus)
        return;
    bool is_direct = find_task();
    bool in_step = env_get(config->env, "SLURM_STEP_ID") && !is_batch_script();
    meeting->slurm = slurm_read(config->env, in_step && (is_direct || !is_interactive()));
    if (!command_specs[config->command_id].has_nodes) /* exec only needs to know slurmstepd */
        return;

    if (!given->standalone && !is_one_of(given->backend, "static c10d"))
        REJECT(OPT_RDZV_BACKEND,
               "etcd and other back ends are Python plug-ins; use c10d, which needs no server");
    rdzv->is_static = !given->standalone && same_text(given->backend, "static");
    rdzv->host = "127.0.0.1";
    rdzv->most = rdzv->port_choices = rdzv->local_ranks = 1;
    rdzv->is_host = rdzv->node_rank = -1;
    bool is_plain_step = slurm->tasks && is_direct && !option_that_places_nodes();
    bool is_torchrun = same_text(path_name(config->invoked_as), "torchrun");
    bool may_choose = !is_torchrun && !same_text(given->scheduler, "none");
    if (same_text(given->scheduler, "slurm") || (may_choose && is_plain_step))
        follow_slurm();

    settle_count();
    settle_node_rank();
    settle_address();
    if (!config_is_valid(config))
        return;
    read_settings();
    if (rdzv->most > 1)
        rdzv->secret = read_secret();
    if (config_is_valid(config))
        warn(is_direct);
}

void config_place_task(struct config *unsettled, int launchers, int rank)
{
    meeting = &unsettled->meeting;
    rdzv = &meeting->rdzv;
    meeting->role = rank < 0 ? SLURM_IDLE_TASK : SLURM_LAUNCHER;
    rdzv->least = rdzv->most = launchers;
    rdzv->node_rank = rank;
    if (launchers == 1 && rdzv->is_static && rdzv->port_choices == 1) { /* the user gave a port */
        meeting->address = rdzv->host;
        meeting->port = rdzv->port;
    }
}
