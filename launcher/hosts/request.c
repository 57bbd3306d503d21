#include "launcher/hosts/request.h"

#include "base/host.h"
#include "base/secret.h"
#include "launcher/cluster/frame.h"

/* Options. */
#define OF_THIS_LAUNCHER "hosts hostfile ssh env detach report notify junit json"
/* Variables. */
#define OF_THE_JOB "PATH LD_LIBRARY_PATH PYTHON* NCCL_* TORCH* PYTORCH_* OMP_* HF_* WANDB_*"
#define OF_ONE_HOST "*_SOCKET_IFNAME NCCL_IB_HCA NCCL_HOSTID CUDA_VISIBLE_DEVICES"
#define OF_THE_LOGIN                                                                               \
    "HOME USER LOGNAME SHELL MAIL PWD OLDPWD SHLVL _ HOSTNAME TERM DISPLAY TMPDIR LANG LC_* "      \
    "SSH_* XDG_* DBUS_* KRB5CCNAME GPULAUNCH_STATE_DIR GPULAUNCH_JOB_*"

struct request request;

static bool is_passed(const char *name, char *entry)
{
    if (env_get(request.config->given_env.items, name))
        return true;
    if (!is_one_of(name, OF_THE_JOB) || is_one_of(name, OF_ONE_HOST))
        return false;
    AUTO_STRV struct strv hidden = secret_hide_in_words((char *[]){entry, NULL});
    return same_text(*hidden.items, entry);
}

/* An option from a variable stays in it, since some mean more when they are typed. */
static void add_options(struct strv *words, struct strv *variables, const struct options *options)
{
    for (enum option_id id = 0; id < OPTION_COUNT; id++) {
        const char *source = options->sources[id].text;
        if (!options->values[id] ||
            is_one_of(option_specs[id].name, OF_THIS_LAUNCHER " " NOT_WITH_HOSTS))
            continue;
        if (config_is_typed(request.config, id))
            option_add_word(words, id, options->values[id]);
        else
            env_set(variables, source, "%s", or_empty(getenv(source)));
    }
}

struct text request_write(size_t node, bool is_here)
{
    static struct label secret;
    if (!*secret.text)
        secret = random_uuid();
    const struct config *config = request.config;
    const struct listed_host *host = &config->hosts.items[node];
    AUTO_STRV struct strv variables = {0};
    for (char *const *entry = config->env; *entry; entry++) {
        AUTO_FREE char *name = copy_until(*entry, "=");
        if (is_passed(name, *entry))
            strv_add(&variables, *entry);
        else if (is_here && request.of_a_login && !json_object_get(request.of_a_login, name) &&
                 !is_one_of(name, OF_ONE_HOST " " OF_THE_LOGIN))
            strv_add(&variables, name); /* or the ranks on this machine alone would have it */
    }
    /* Of two options with one name, the later counts. */
    AUTO_STRV struct strv words =
        strv_split(request.job_id ? "gpulaunch run" : "gpulaunch check --json", " ");
    if (host->slots && !config->options->values[OPT_NPROC_PER_NODE])
        strv_addf(&words, "--%s=%d", request.job_id ? "nproc-per-node" : "expect-gpus",
                  host->slots);
    if (config->dry_run && !config->nodes.master.host)
        strv_add(&words, "--master-addr=node-0");
    add_options(&words, &variables, config->options);
    if (host->gpus)
        option_add_word(&words, OPT_GPUS, host->gpus);
    if (request.python)
        option_add_word(&words, OPT_PYTHON, request.python);
    strv_add(&words, "--scheduler=none");
    strv_addf(&words, "--nnodes=%zu", config->hosts.count);
    strv_addf(&words, "--node-rank=%zu", node);
    strv_add(&words, "--");
    strv_add_all(&words, config->command.items);
    strv_addf(&variables, SECRET_VARIABLE "=%s", secret.text);
    strv_addf(&variables, HOST_NODE_VARIABLE "=%s", or_empty(request.job_id));
    struct text out = {0};
    FOR_EACH (word, words)
        frame_add(&out, FRAME_WORD, *word, strlen(*word));
    FOR_EACH (variable, variables)
        frame_add(&out, FRAME_VARIABLE, *variable, strlen(*variable));
    /* The path as it was typed, since a link may lead elsewhere on another host. */
    AUTO_FREE char *folder = get_current_dir_name();
    frame_add(&out, FRAME_START, folder, strlen(or_empty(folder)));
    return out;
}

void request_say_kept_back(void)
{
    AUTO_TEXT struct text names = {0};
    for (char *const *entry = request.config->env; request.of_a_login && *entry; entry++) {
        AUTO_FREE char *name = copy_until(*entry, "=");
        json_int_t theirs = field_int(request.of_a_login, name);
        if (is_passed(name, *entry) || theirs == text_checksum(*entry) ||
            is_one_of(name, OF_THE_LOGIN) || option_of_variable(*entry) >= 0)
            continue;
        if (request.is_node && (theirs >= 0 || is_one_of(name, OF_ONE_HOST)))
            text_item(&names, ", ", "%s (only this machine's ranks get its value)", name);
        else if (is_one_of(name, OF_THE_JOB " " OF_ONE_HOST " *_TOKEN *_API_KEY"))
            text_item(&names, ", ", "%s", name);
    }
    if (names.length)
        say_always("kept back from the other hosts: %s; --env NAME passes a variable to all",
                   names.data);
}
