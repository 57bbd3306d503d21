/* The types of options. Each read_TYPE returns the member's value, which is the default if the
 * option was not given or has a bad value. */
#include "launcher/config/config.h"

#include "base/file.h"
#include "base/words.h"
#include "rendezvous/net.h"

#include <float.h>

bool config_is_typed(const struct config *config, enum option_id id)
{
    return *config->options->sources[id].text == '-';
}

bool config_is_valid(const struct config *config)
{
    return !config->error->exit_code;
}

void config_reject(struct config *config, enum option_id id, const char *format, ...)
{
    if (!config_is_valid(config))
        return;
    FORMAT_ARGUMENTS(reason, format);
    const char *source = config->options->sources[id].text;
    if (option_specs[id].value)
        error_set(config->error, EXIT_USAGE, "%s%s'%.200s': %s", source, *source == '-' ? " " : "=",
                  config->options->values[id], reason);
    else
        error_set(config->error, EXIT_USAGE, "%s: %s", source, reason);
}

void *config_keep(struct config *config, void *memory)
{
    strv_take(&config->memory, memory);
    return memory;
}

/* One option while it is read. */
struct value {
    struct config *config;
    enum option_id id;
    const char *text; /* NULL if it was not given */
    char *word;       /* the text after parse_clean; never NULL */
};

static void reject(struct value value, const char *reason)
{
    config_reject(value.config, value.id, "%s", reason);
}

/* General types */

static bool read_switch(struct value value)
{
    return value.text;
}

static bool read_off_switch(struct value value)
{
    return !value.text;
}

static const char *read_raw(struct value value)
{
    return value.text;
}

static const char *read_cleaned(struct value value)
{
    return value.text ? value.word : NULL;
}

/* An empty word counts as not given. */
static const char *read_word(struct value value, const char *usual)
{
    return text_or(value.word, usual);
}

/* As typed, without the carriage return that a Windows script leaves. */
static const char *read_text(struct value value, const char *usual)
{
    if (!value.text)
        return usual;
    size_t length = strlen(value.text);
    if (is_one_of(value.text, "*\r"))
        length--;
    return config_keep(value.config, xstrndup(value.text, length));
}

/* Shells do not expand ~/ after "--option=". */
static const char *read_path(struct value value)
{
    const char *path = read_text(value, NULL);
    const char *home = env_get(value.config->env, "HOME");
    if (home && starts_with(path, "~/"))
        return config_keep(value.config, xformat("%s%s", home, path + 1));
    return text_or(path, NULL);
}

static int read_integer(struct value value, int min, int max, int number)
{
    if (value.text && !parse_int(value.text, min, max, &number))
        reject(value, make_label("give a whole number from %d to %d", min, max).text);
    return number;
}

static double read_duration(struct value value, double seconds)
{
    if (value.text && !parse_duration(value.text, &seconds))
        reject(value, "give a duration, such as 90 (seconds), 0.5, 10m, 1h30m, 2d or HH:MM:SS");
    return seconds;
}

static double read_timeout(struct value value, double least, const char *if_less, double usual)
{
    double seconds = read_duration(value, usual);
    if (value.text && seconds < least)
        reject(value, if_less);
    return seconds;
}

static int64_t read_size(struct value value)
{
    int64_t bytes = 0;
    if (value.text && !(parse_size(value.text, &bytes) && bytes))
        reject(value, "give a size with its unit, such as 20G or 8000M");
    return bytes;
}

/* Returns the position among the choices, from 1, or else 0. Case does not matter: value.word gets
 * the spelling of the choice. */
static unsigned read_position(struct value value, const char *choices)
{
    AUTO_STRV struct strv words = strv_split(choices, " ");
    AUTO_TEXT struct text list = {0};
    for (unsigned i = 0; i < words.count; i++) {
        if (strcasecmp(value.word, words.items[i]) == 0) {
            memcpy(value.word, words.items[i], strlen(value.word));
            return i + 1;
        }
        text_item(&list, i + 1 < words.count ? ", " : " or ", "%s", words.items[i]);
    }
    if (*value.word)
        config_reject(value.config, value.id, "give %s", list.data);
    return 0;
}

static const char *read_choice(struct value value, const char *choices)
{
    return read_position(value, choices) ? value.word : NULL;
}

static struct strv read_words(struct value value, const char *usual)
{
    struct strv words;
    if (!words_split(&words, text_or(value.text, usual), env_get(value.config->env, "HOME")))
        reject(value, "a quote in it is not closed");
    return words;
}

static int read_port(struct value value)
{
    return *value.word ? read_integer(value, 0, 65535, -1) : -1;
}

static struct host_and_port read_endpoint(struct value value)
{
    int port = -1;
    char *host = config_keep(value.config, endpoint_parse(value.word, &port));
    if (!host)
        reject(value, "write HOST, HOST:PORT or [IPV6]:PORT, with a port up to 65535");
    return (struct host_and_port){text_or(host, NULL), port};
}

/* Types with a syntax of their own */

/* For a number it also sets config->ranks. */
static enum rank_count read_rank_count(struct value value)
{
    if (!value.text)
        return COUNT_DEFAULT;
    if (strcasecmp(value.word, "gpu") == 0)
        return COUNT_GPUS;
    if (strcasecmp(value.word, "cpu") == 0)
        return COUNT_CPUS;
    if (strcasecmp(value.word, "auto") == 0)
        return COUNT_AUTO;
    if (!parse_int(value.word, 1, MAX_LOCAL_RANKS, &value.config->ranks))
        config_reject(value.config, value.id,
                      "give a number of ranks from 1 to %d, or gpu, cpu or auto", MAX_LOCAL_RANKS);
    return COUNT_GIVEN;
}

static struct host_list read_hosts(struct value value)
{
    struct host_list hosts = {0};
    AUTO_FREE char *problem = value.text ? host_list_parse(&hosts, value.text) : NULL;
    if (problem)
        reject(value, problem);
    return hosts;
}

static struct host_list read_hostfile(struct value value)
{
    struct host_list hosts = value.config->hosts;
    if (!value.text)
        return hosts;
    AUTO_TEXT struct text content = {0};
    int result = file_read_into(&content, or_empty(read_path(value)), (size_t)16 << 20);
    FOR_ARRAY (byte, content.data, content.length)
        if (!*byte) /* it would end the list in silence */
            *byte = '?';
    AUTO_FREE char *problem = NULL;
    if (hosts.count)
        problem = xstrdup("--hosts names the hosts too; leave out one of the two");
    else if (result < 0)
        problem = xformat("%s; give a file with one host on each line", strerror(errno));
    else
        problem = host_list_parse_file(&hosts, text_get(&content));
    if (problem)
        reject(value, problem);
    return hosts;
}

/* --wait=1 is a second, but GPULAUNCH_WAIT=1 turns waiting on. */
static double read_wait(struct value value)
{
    bool on = value.text;
    if (!*value.word || (!config_is_typed(value.config, value.id) && parse_bool(value.word, &on)))
        return on ? INFINITY : -1;
    return read_duration(value, INFINITY);
}

static const char *read_name(struct value value, size_t longest)
{
    if (!*value.word)
        return NULL;
    const char *name = read_text(value, "");
    if (strlen(name) > longest)
        reject(value, make_label("give a name of at most %zu bytes", longest).text);
    return name;
}

static const char *read_local_rank_option(struct value value)
{
    bool on = value.text;
    if (!parse_bool(value.word, &on) && read_position(value, "dash underscore") == 2)
        return "--local_rank";
    return on ? "--local-rank" : NULL;
}

/* NCCL would read the space of "ib0, eth0" as part of a name. */
static const char *read_names(struct value value)
{
    if (!*value.word)
        return NULL;
    AUTO_STRV struct strv names = strv_split(value.word, ", \t");
    return config_keep(value.config, strv_join(&names, ","));
}

static double read_bandwidth(struct value value)
{
    double rate = 0;
    char *unit = strstr(value.word, "GB/s"); /* not Gb/s, which is an eighth of it */
    if (same_text(unit, "GB/s"))
        *unit = '\0';
    if (value.text && !parse_number(value.word, &rate))
        reject(value, "give gigabytes per second, such as 200 or 12.5");
    return rate;
}

static const unsigned char *read_streams(struct value value)
{
    enum { BOTH = STREAM_OUT | STREAM_ERR };
    unsigned char *by_rank = config_keep(value.config, xcalloc(MAX_LOCAL_RANKS, 1));
    int streams;
    if (parse_int(value.word, 0, BOTH, &streams))
        return memset(by_rank, streams, MAX_LOCAL_RANKS);
    AUTO_STRV struct strv pairs = strv_split(value.word, ",");
    FOR_EACH (pair, pairs) {
        char *rest = *pair;
        int rank;
        if (parse_int(strsep(&rest, ":"), 0, MAX_LOCAL_RANKS - 1, &rank) &&
            parse_int(rest, 0, BOTH, &streams))
            by_rank[rank] = (unsigned char)streams;
        else
            reject(value, "give 0 (none), 1 (stdout), 2 (stderr) or 3 (both), or one for each "
                          "local rank, as in 0:1,10:3");
    }
    return by_rank;
}

/* The text lists the ranks that are shown. */
static const bool *read_hidden_ranks(struct value value)
{
    AUTO_STRV struct strv shown = strv_split(value.word, ", []");
    bool *hidden = config_keep(value.config, xcalloc(MAX_LOCAL_RANKS, sizeof *hidden));
    memset(hidden, shown.count > 0, MAX_LOCAL_RANKS);
    FOR_EACH (item, shown) {
        int rank;
        if (parse_int(*item, 0, MAX_LOCAL_RANKS - 1, &rank))
            hidden[rank] = false;
        else
            reject(value, "give local ranks, such as 0,1,2");
    }
    return hidden;
}

/* A comma ends a text, but two commas are one literal comma. */
static struct strv read_texts(struct value value)
{
    struct strv texts = {0};
    struct text item = {0};
    for (const char *at = read_text(value, ""); *at; at++) {
        if (*at == ',' && at[1] != ',') {
            strv_take(&texts, text_take(&item));
            continue;
        }
        if (*at == ',')
            at++;
        text_add(&item, at, 1);
    }
    if (item.length)
        strv_take(&texts, text_take(&item));
    return texts;
}

static const char *read_plug_in(struct value value, const char *usual, const char *instead)
{
    if (!same_text(read_word(value, usual), usual))
        config_reject(value.config, value.id,
                      "gpulaunch loads no Python plug-ins; leave the option out, and use %s",
                      instead);
    return usual;
}

static struct value value_of(struct config *config, enum option_id id)
{
    const char *text = config->options->values[id];
    return (struct value){config, id, text, config_keep(config, parse_clean(text))};
}

void config_read_values(struct config *config)
{
#define OPTION(id, name, letter, value, flags, help, member, type, ...)                            \
    config->member = read_##type(value_of(config, OPT_##id), ##__VA_ARGS__);
#include "launcher/config/options.def"
}

void config_free(struct config *config)
{
    strv_free(&config->output.duplicates[0]);
    strv_free(&config->output.duplicates[1]);
    host_list_free(&config->hosts);
    strv_free(&config->ssh);
    strv_free(&config->given_env);
    strv_free(&config->own_env);
    strv_free(&config->restart_args);
    strv_free(&config->typed_options);
    strv_free(&config->memory);
}
