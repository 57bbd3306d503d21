#include "launcher/config/rdzv_conf.h"

#include "base/clock.h"
#include "base/parse.h"
#include "base/text.h"
#include "launcher/console/messages.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <string.h>

#define LONGEST_SECRET 4096
#define LONGEST_WAIT 1e9

enum key {
    JOIN,
    STATIC_JOIN,
    READ,
    LAST_CALL,
    INTERVAL,
    ATTEMPTS,
    LINK,
    UNUSED_CLOSE,
    UNUSED_HEARTBEAT,
    IS_HOST,
    STORE_TYPE
};
#define DURATIONS IS_HOST /* the keys before it */
static const char *const keys[] = {"join_timeout",        "timeout",
                                   "read_timeout",        "last_call_timeout",
                                   "keep_alive_interval", "keep_alive_max_attempt",
                                   "link_timeout",        "close_timeout",
                                   "heartbeat_timeout",   "is_host",
                                   "store_type",          "rank",
                                   "use_libuv",           NULL};

static void read_setting(struct rdzv_settings *rdzv, double *durations, const char *key,
                         const char *value, struct reader *reader)
{
    int id = 0;
    while (keys[id] && strcmp(keys[id], key) != 0)
        id++;
    bool is_host = false;
    if (!keys[id]) {
        const char *nearest = parse_nearest(key, keys);
        say_warning("--rdzv-conf: '%s' is no setting, and is passed over%s%s", key,
                    nearest ? "; the nearest is " : "", nearest ? nearest : "");
    } else if (id < DURATIONS && (!parse_duration(value, &durations[id]) ||
                                  (durations[id] == 0 && id != LAST_CALL && id < UNUSED_CLOSE))) {
        value_reject(reader, OPT_RDZV_CONF, "%s takes a number%s above 0", key,
                     id == ATTEMPTS ? "" : " of seconds, or a duration,");
    } else if (id == IS_HOST && !parse_bool(value, &is_host) && strcasecmp(value, "f") != 0 &&
               strcasecmp(value, "t") != 0) {
        value_reject(reader, OPT_RDZV_CONF, "is_host takes 1 or 0");
    } else if (id == IS_HOST) {
        rdzv->is_host = is_host || strcasecmp(value, "t") == 0;
    } else if (id == STORE_TYPE && strcasecmp(value, "tcp") != 0) {
        value_reject(reader, OPT_RDZV_CONF,
                     "the nodes meet over TCP only; leave out store_type, and give HOST:PORT");
    }
}

void config_read_settings(struct rdzv_settings *rdzv, struct reader *reader)
{
    double durations[DURATIONS] = {[LAST_CALL] = 30, [INTERVAL] = 5, [ATTEMPTS] = 3, [LINK] = 300};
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
            read_setting(rdzv, durations, key, value, reader);
        }
    }
    double usual = durations[STATIC_JOIN] > 0 ? durations[STATIC_JOIN] : 900;
    usual = rdzv->is_static ? usual : 600;
    rdzv->join_timeout = durations[JOIN] > 0 ? durations[JOIN] : usual;
    rdzv->dial_timeout =
        durations[READ] > 0 && durations[JOIN] == 0 ? durations[READ] : rdzv->join_timeout;
    rdzv->last_call = durations[LAST_CALL];
    /* The links are served four times a second. */
    rdzv->silence = fmax(1, fmin(LONGEST_WAIT, durations[INTERVAL] * durations[ATTEMPTS]));
    rdzv->link_timeout = fmin(LONGEST_WAIT, durations[LINK]);
}

/* An editor's byte-order mark and line endings are no part of it. */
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
        problem = "it must hold a text of 1 to 4096 bytes";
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
    /* Most likely a failed `$(cat FILE)`, which must not leave the job open in silence. */
    if (rdzv->secret && !*rdzv->secret && !reader->failed) {
        say_warning(SECRET_VARIABLE " is empty, so the nodes prove no secret");
        rdzv->secret = NULL;
    }
}
