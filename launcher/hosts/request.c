#include "launcher/hosts/request.h"

#include "base/secret.h"
#include "launcher/cluster/frame.h"

/* Options. */
#define OF_THIS_LAUNCHER "hosts hostfile ssh env detach name report notify junit json"
/* Variables. */
#define OF_THE_JOB "PATH LD_LIBRARY_PATH PYTHON* NCCL_* TORCH* PYTORCH_* OMP_* HF_* WANDB_*"
#define OF_ONE_HOST "*_SOCKET_IFNAME NCCL_IB_HCA NCCL_HOSTID CUDA_VISIBLE_DEVICES"
#define OF_THE_LOGIN                                                                               \
    "HOME USER LOGNAME SHELL MAIL PWD OLDPWD SHLVL _ HOSTNAME TERM DISPLAY TMPDIR LANG LC_* "      \
    "SSH_* "                                                                                       \
    "XDG_* DBUS_* KRB5CCNAME GPULAUNCH_STATE_DIR GPULAUNCH_JOB_*"

static bool is_secret(const char *entry)
{
    AUTO_STRV struct strv hidden = secret_hide_in_words((char *[]){(char *)entry, NULL});
    return !same_text(*hidden.items, entry);
}

static bool is_passed(const struct config *config, const char *name, const char *entry)
{
    return env_get(config->given_env.items, name) ||
           (is_one_of(name, OF_THE_JOB) && !is_one_of(name, OF_ONE_HOST) && !is_secret(entry));
}

static void add_text(struct text *out, enum frame_kind kind, const char *text)
{
    frame_add(out, kind, text, strlen(text));
}

/* An option from a variable stays in it, since some mean more when they are typed. */
static void add_options(struct strv *words, struct strv *variables, const struct config *config)
{
    const struct options *options = config->options;
    for (enum option_id id = 0; id < OPTION_COUNT; id++) {
        const char *source = options->sources[id].text;
        if (!options->values[id] ||
            is_one_of(option_specs[id].name, OF_THIS_LAUNCHER " " NOT_WITH_HOSTS))
            continue;
        if (config_is_typed(config, id))
            option_add_word(words, id, options->values[id]);
        else
            env_set(variables, source, "%s", or_empty(env_get(environ, source)));
    }
}

void request_write(struct text *out, const struct request *request, size_t node,
                   const json_t *other_variables)
{
    const struct config *config = request->config;
    const struct listed_host *host = &config->hosts.items[node];
    bool is_check = config->command_id == COMMAND_CHECK;
    AUTO_STRV struct strv variables = {0};
    for (char *const *entry = config->env; *entry; entry++) {
        AUTO_FREE char *name = copy_until(*entry, "=");
        bool is_own = is_one_of(name, OF_ONE_HOST " " OF_THE_LOGIN);
        if (is_passed(config, name, *entry))
            strv_add(&variables, *entry);
        else if (json_object_size(other_variables) && !is_own &&
                 !json_object_get(other_variables, name))
            strv_add(&variables, name); /* or the ranks on this machine alone would have it */
    }
    /* Of two options with one name, the later counts. */
    AUTO_STRV struct strv words =
        strv_split(is_check ? "gpulaunch check --json" : "gpulaunch run", " ");
    if (host->slots && !config->options->values[OPT_NPROC_PER_NODE])
        strv_addf(&words, "--%s=%d", is_check ? "expect-gpus" : "nproc-per-node", host->slots);
    if (config->dry_run && !config->nodes.master.host)
        strv_addf(&words, "--master-addr=%s", "node-0");
    add_options(&words, &variables, config);
    if (host->gpus)
        option_add_word(&words, OPT_GPUS, host->gpus);
    if (request->python)
        option_add_word(&words, OPT_PYTHON, request->python);
    strv_add(&words, "--scheduler=none");
    strv_addf(&words, "--nnodes=%zu", config->hosts.count);
    strv_addf(&words, "--node-rank=%zu", node);
    strv_add(&words, "--");
    strv_add_all(&words, config->command.items);
    strv_addf(&variables, SECRET_VARIABLE "=%s", request->secret.text);
    strv_addf(&variables, HOST_NODE_VARIABLE "=%s", request->job_id);
    FOR_EACH (word, words)
        add_text(out, FRAME_WORD, *word);
    FOR_EACH (variable, variables)
        add_text(out, FRAME_VARIABLE, *variable);
    /* The path as it was typed, since a link may lead elsewhere on another host. */
    AUTO_FREE char *folder = get_current_dir_name();
    add_text(out, FRAME_START, or_empty(folder));
}

void request_say_kept_back(const struct config *config, bool is_node, const json_t *other_variables)
{
    AUTO_TEXT struct text names = {0};
    for (char *const *entry = config->env; other_variables && *entry; entry++) {
        AUTO_FREE char *name = copy_until(*entry, "=");
        json_int_t theirs = field_int(other_variables, name);
        if (is_passed(config, name, *entry) || theirs == text_checksum(*entry) ||
            is_one_of(name, OF_THE_LOGIN) || option_of_variable(*entry) >= 0)
            continue;
        if (is_node && (theirs >= 0 || is_one_of(name, OF_ONE_HOST)))
            text_item(&names, ", ", "%s (only this machine's ranks get its value)", name);
        else if (is_one_of(name, OF_THE_JOB " " OF_ONE_HOST " *_TOKEN *_API_KEY"))
            text_item(&names, ", ", "%s", name);
    }
    if (names.length)
        say_always("kept back from the other hosts: %s; --env NAME passes a variable to all",
                   names.data);
}
