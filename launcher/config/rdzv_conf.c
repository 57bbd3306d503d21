/* Reads --rdzv-conf, and the secret that authenticates the nodes. */
#include "base/parse.h"
#include "launcher/config/option_values.h"

#include <iconv.h>

#define LONGEST_SECRET 4096
#define LONGEST_WAIT 1e9

/* In seconds. 0 is "not given" for the first three. */
struct rdzv_conf {
    double join_timeout, timeout, read_timeout;
    double last_call_timeout, keep_alive_interval, keep_alive_max_attempt, link_timeout;
};

/* The keys that take a number. */
static void read_number(struct rdzv_conf *conf, const char *key, const char *value,
                        struct reader *reader)
{
    const struct {
        const char *key;
        double *value;
        bool may_be_zero;
    } numbers[] = {
        {"join_timeout", &conf->join_timeout, false},
        {"timeout", &conf->timeout, false},
        {"read_timeout", &conf->read_timeout, false},
        {"last_call_timeout", &conf->last_call_timeout, true},
        {"keep_alive_interval", &conf->keep_alive_interval, false},
        {"keep_alive_max_attempt", &conf->keep_alive_max_attempt, false},
        {"link_timeout", &conf->link_timeout, false},
        {"close_timeout", &(double){0}, true},
        {"heartbeat_timeout", &(double){0}, true},
    };
    const char *keys[COUNT_OF(numbers) + 3] = {"is_host", "store_type"};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        keys[i + 2] = numbers[i].key;
        if (strcmp(key, numbers[i].key) != 0)
            continue;
        if (!parse_duration(value, numbers[i].value) ||
            (*numbers[i].value == 0 && !numbers[i].may_be_zero))
            value_reject(reader, OPT_RDZV_CONF, "%s takes a number%s above 0", key,
                         numbers[i].value == &conf->keep_alive_max_attempt
                             ? ""
                             : " of seconds, or a duration,");
        return;
    }
    const char *nearest = parse_nearest(key, keys);
    say_warning("--rdzv-conf: unknown setting '%s', ignored%s%s", key,
                nearest ? "; the nearest is " : "", nearest ? nearest : "");
}

static void read_setting(struct rdzv_settings *rdzv, struct rdzv_conf *conf, const char *key,
                         const char *value, struct reader *reader)
{
    if (strcmp(key, "is_host") == 0) {
        bool is_host = strcasecmp(value, "t") == 0;
        if (!is_host && strcasecmp(value, "f") != 0 && !parse_bool(value, &is_host))
            value_reject(reader, OPT_RDZV_CONF, "is_host takes 1 or 0");
        rdzv->is_host = is_host;
    } else if (strcmp(key, "store_type") == 0) {
        if (strcasecmp(value, "tcp") != 0)
            value_reject(reader, OPT_RDZV_CONF,
                         "the nodes meet over TCP only; leave out store_type, and give HOST:PORT");
    } else if (strcmp(key, "rank") != 0 && strcmp(key, "use_libuv") != 0) {
        read_number(conf, key, value, reader);
    }
}

void config_read_settings(struct rdzv_settings *rdzv, struct reader *reader)
{
    struct rdzv_conf conf = {.last_call_timeout = 30,
                             .keep_alive_interval = 5,
                             .keep_alive_max_attempt = 3,
                             .link_timeout = 300};
    const char *text = "";
    rdzv->is_host = -1;
    value_word(reader, OPT_RDZV_CONF, &text);
    AUTO_STRV struct strv settings = strv_split(text, ",");
    for (size_t i = 0; i < settings.count; i++) {
        char *setting = settings.items[i] + strspn(settings.items[i], " ");
        char *equals = strchr(setting, '=');
        if (!equals || equals == setting || !equals[1]) {
            value_reject(reader, OPT_RDZV_CONF, "write KEY=VALUE,KEY=VALUE");
        } else if (rdzv->most > 1) {
            *equals = '\0';
            AUTO_FREE char *key = parse_clean(setting);
            AUTO_FREE char *value = parse_clean(equals + 1);
            read_setting(rdzv, &conf, key, value, reader);
        }
    }
    double usual = conf.timeout > 0 ? conf.timeout : 900;
    usual = rdzv->is_static ? usual : 600;
    rdzv->join_timeout = conf.join_timeout > 0 ? conf.join_timeout : usual;
    rdzv->dial_timeout =
        conf.read_timeout > 0 && conf.join_timeout == 0 ? conf.read_timeout : rdzv->join_timeout;
    rdzv->has_usual_timeouts = conf.join_timeout == 0 && conf.read_timeout == 0;
    rdzv->last_call = conf.last_call_timeout;
    /* The links are served four times a second. */
    rdzv->silence =
        fmax(1, fmin(LONGEST_WAIT, conf.keep_alive_interval * conf.keep_alive_max_attempt));
    rdzv->link_timeout = fmin(LONGEST_WAIT, conf.link_timeout);
}

/* Removes white space, and the byte-order mark and line endings that an editor adds. */
static char *trimmed(const char *text)
{
    text += starts_with(text, "\xef\xbb\xbf") ? 3 : 0;
    static const char blank[] = " \t\n\v\f\r";
    text += strspn(text, blank);
    size_t length = strlen(text);
    while (length && strchr(blank, text[length - 1]))
        length--;
    struct text secret = {0};
    for (size_t i = 0; i < length; i++)
        if (text[i] != '\r' || text[i + 1] != '\n')
            text_add(&secret, text + i, 1);
    return text_take(&secret);
}

/* PowerShell's > and Notepad's "Unicode" write UTF-16, with a byte-order mark. Gives the length. */
static size_t from_utf16(char *bytes, size_t length, size_t room)
{
    AUTO_FREE char *copy = memcpy(xcalloc(length, 1), bytes, length);
    char *in = copy;
    char *out = bytes;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return length;
    bool whole = iconv(converter, &in, &length, &out, &room) != (size_t)-1;
    iconv_close(converter);
    *out = '\0';
    return whole ? (size_t)(out - bytes) : SIZE_MAX;
}

static void read_secret_file(struct rdzv_settings *rdzv, const char *path, struct reader *reader)
{
    char bytes[(2 * LONGEST_SECRET) + 4] = "";
    FILE *file = fopen(path, "re");
    size_t length = file ? fread(bytes, 1, sizeof bytes - 1, file) : 0;
    const char *problem = !file || ferror(file) ? strerror(errno) : NULL;
    if (file)
        fclose(file);
    if (starts_with(bytes, "\xff\xfe") || starts_with(bytes, "\xfe\xff"))
        length = from_utf16(bytes, length, sizeof bytes - 1);
    rdzv->secret = value_keep(reader, trimmed(bytes));
    if (!problem && (length > LONGEST_SECRET || strlen(bytes) < length || !*rdzv->secret))
        problem = "it must contain text of 1 to 4096 bytes";
    if (problem)
        value_reject(reader, OPT_SECRET_FILE,
                     "%s; make one with: (umask 077; head -c 32 /dev/urandom | base64 >FILE)",
                     problem);
}

void config_read_secret(struct rdzv_settings *rdzv, struct reader *reader)
{
    const char *path = NULL;
    const char *inherited = env_get(reader->env, SECRET_VARIABLE);
    value_path(reader, OPT_SECRET_FILE, &path);
    if (rdzv->most <= 1)
        return;
    if (value_given(reader, OPT_SECRET_FILE))
        read_secret_file(rdzv, path ? path : "", reader);
    else if (inherited)
        rdzv->secret = value_keep(reader, trimmed(inherited));
    /* Probably a failed `$(cat FILE)`. The user must know that the job is not protected. */
    if (rdzv->secret && !*rdzv->secret && !reader->failed) {
        say_warning(SECRET_VARIABLE " is empty, so nodes are not authenticated");
        rdzv->secret = NULL;
    }
}
