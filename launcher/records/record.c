#include "launcher/records/record.h"

#include "base/abstract_socket.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/host.h"
#include "base/parse.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define SHORTEST_PREFIX 4 /* or `stop 2`, meant as GPU 2, could stop a job */
#define STALE_SECONDS (5 * RECORD_REWRITE_SECONDS)

char *record_state_folder(char *const *env)
{
    static const char *const places[][2] = {{"GPULAUNCH_STATE_DIR", ""},
                                            {"XDG_STATE_HOME", "/gpulaunch"},
                                            {"HOME", "/.local/state/gpulaunch"}};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *root = env_get(env, places[i][0]);
        if (root && *root)
            return xformat("%s%s", root, places[i][1]);
    }
    return NULL;
}

char *record_folder(char *const *env, bool create)
{
    AUTO_FREE char *state = record_state_folder(env);
    errno = ENOENT;
    if (!state)
        return NULL;
    AUTO_FREE char *folder = xformat("%s/jobs-%u", state, geteuid());
    struct stat info;
    if (create && stat(folder, &info) < 0 &&
        (file_make_folders(state) < 0 || (mkdir(folder, 0700) < 0 && errno != EEXIST)))
        return NULL;
    if (lstat(folder, &info) < 0)
        return NULL;
    errno = EACCES;
    if (!S_ISDIR(info.st_mode) || info.st_uid != geteuid() ||
        (create && (info.st_mode & 077) && chmod(folder, 0700) < 0))
        return NULL;
    return realpath(folder, NULL);
}

bool record_is_id(const char *text)
{
    return strspn(text, "0123456789abcdef") == 8 && !text[8];
}

bool record_is_live(const json_t *record)
{
    const char *state = field_text(record, "state");
    return strcmp(state, "queued") == 0 || strcmp(state, "starting") == 0 ||
           strcmp(state, "running") == 0;
}

json_t *record_text(json_t *record, const char *bytes)
{
    json_t *text = encode_text(bytes);
    if (!bytes || strcmp(bytes, json_string_value(text)) == 0)
        return text;
    AUTO_TEXT struct text hex = {0};
    for (const char *c = bytes; *c; c++)
        text_printf(&hex, "%02x", (unsigned char)*c);
    if (!json_object_get(record, "bytes"))
        json_object_set_new(record, "bytes", json_object());
    json_object_set_new(json_object_get(record, "bytes"), json_string_value(text),
                        json_string(hex.data));
    return text;
}

char *record_bytes(const json_t *record, const char *text)
{
    const char *hex = field_text(json_object_get(record, "bytes"), text);
    struct text bytes = {0};
    for (; hex[0] && hex[1]; hex += 2)
        text_printf(&bytes, "%c", (int)strtol((char[]){hex[0], hex[1], 0}, NULL, 16));
    return bytes.length ? text_take(&bytes) : xstrdup(text);
}

static json_t *load(const char *folder, const char *id)
{
    AUTO_FREE char *path = xformat("%s/%s.json", folder, id);
    /* O_NONBLOCK: a FIFO in the file's place must not hold us. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "r");
    json_auto_t *record = file ? json_loadf(file, 0, NULL) : NULL;
    if (file)
        fclose(file);
    return field_int(record, "schema") == RECORD_SCHEMA &&
                   strcmp(field_text(record, "id"), id) == 0 && *field_text(record, "state")
               ? json_incref(record)
               : NULL;
}

/* The state of a job whose record says that it lives, or NULL if that stands. */
static const char *correction(const json_t *record, bool here, double written)
{
    double now = clock_read(CLOCK_REALTIME);
    AUTO_FREE char *lock = xformat(JOB_LOCK_PREFIX "%s", field_text(record, "id"));
    if (here)
        return abstract_is_listening(lock) ? NULL : "lost";
    /* Two hosts may have one name, but the other one would have written since our boot. */
    if (strcmp(field_text(record, "host"), host_name()) == 0 &&
        !host_same_boot(field_text(record, "place")) && written < now - clock_read(CLOCK_BOOTTIME))
        return "lost";
    return now - written < STALE_SECONDS ? NULL : "unknown";
}

static json_t *read_one(const char *folder, const char *id)
{
    json_auto_t *record = load(folder, id);
    bool here = strcmp(field_text(record, "place"), host_place(0).text) == 0;
    if (record_is_live(record)) {
        AUTO_FREE char *path = xformat("%s/%s.json", folder, id);
        struct stat info = {0};
        stat(path, &info);
        const char *state = correction(record, here, (double)info.st_mtime);
        if (state) { /* it may have ended properly since it was read */
            json_decref(record);
            record = load(folder, id);
        }
        if (state && record_is_live(record)) {
            json_object_set_new(record, "state", json_string(state));
            json_object_set_new(record, "last_seen", json_integer(info.st_mtime));
        }
    }
    json_object_set_new(record, "here", json_boolean(here));
    return json_incref(record);
}

struct dated {
    const char *id;
    double written;
};

static int latest_first(const void *a, const void *b)
{
    double difference = ((const struct dated *)b)->written - ((const struct dated *)a)->written;
    return (difference > 0) - (difference < 0);
}

struct strv record_ids(const char *folder)
{
    AUTO_CLOSE int at = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    AUTO_STRV struct strv names = file_list("%s", folder);
    AUTO_FREE struct dated *found = xcalloc(names.count, sizeof *found);
    size_t count = 0;
    for (size_t i = 0; at >= 0 && i < names.count; i++) {
        struct stat info;
        char *suffix = strchrnul(names.items[i], '.');
        if (strcmp(suffix, ".json") != 0 || fstatat(at, names.items[i], &info, 0) < 0)
            continue;
        *suffix = '\0';
        if (record_is_id(names.items[i]))
            found[count++] = (struct dated){
                names.items[i], (double)info.st_mtime + ((double)info.st_mtim.tv_nsec / 1e9)};
    }
    qsort(found, count, sizeof *found, latest_first);
    struct strv ids = {0};
    for (size_t i = 0; i < count; i++)
        strv_add(&ids, found[i].id);
    return ids;
}

json_t *record_read(char *const *env, const char *id)
{
    AUTO_FREE char *folder = record_folder(env, false);
    return folder ? read_one(folder, id) : NULL;
}

/* Far quicker than parsing it. */
static bool may_be_live(const char *folder, const char *id)
{
    AUTO_FREE char *text = file_read("%s/%s.json", folder, id);
    return text && (strstr(text, "\"queued\"") || strstr(text, "\"starting\"") ||
                    strstr(text, "\"running\""));
}

json_t *records_read(char *const *env, size_t most_ended)
{
    json_t *records = json_array();
    AUTO_FREE char *folder = record_folder(env, false);
    AUTO_STRV struct strv ids = folder ? record_ids(folder) : (struct strv){0};
    for (size_t i = 0, ended = 0; i < ids.count; i++) {
        json_auto_t *record = ended < most_ended || may_be_live(folder, ids.items[i])
                                  ? read_one(folder, ids.items[i])
                                  : NULL;
        if (record && (record_is_live(record) || ended++ < most_ended))
            json_array_append(records, record);
    }
    return records;
}

void record_describe(struct text *text, const json_t *record)
{
    const char *name = field_text(record, "name");
    text_printf(text, "job %s%s%s%s", field_text(record, "id"), *name ? " (" : "", name,
                *name ? ")" : "");
}

enum match { BY_ID, BY_NAME, BY_CLEAN_NAME, BY_PREFIX, BY_NOTHING };

/* `typed` is valid UTF-8, and `clean` is parse_clean's form of it. */
static bool matches(const json_t *record, enum match how, const char *typed, const char *clean)
{
    if (how == BY_NOTHING)
        return true;
    const char *name = field_text(record, "name");
    if (how == BY_NAME)
        return *name && strcmp(name, typed) == 0;
    if (how == BY_CLEAN_NAME) {
        AUTO_FREE char *clean_name = parse_clean(name);
        return *clean && strcmp(clean_name, clean) == 0;
    }
    return strlen(clean) >= SHORTEST_PREFIX &&
           strncasecmp(field_text(record, "id"), clean, strlen(clean) + (how == BY_ID)) == 0;
}

/* Of several that share a name the live one is meant, this host's before another's, or else the
 * last. Nothing else is guessed. */
static json_t *narrow(const json_t *records, enum match how, const char *typed)
{
    json_auto_t *all = json_array();
    json_auto_t *live = json_array();
    json_auto_t *here = json_array();
    json_auto_t *repaired = encode_text(typed ? typed : "");
    AUTO_FREE char *clean = parse_clean(typed ? typed : "");
    size_t i;
    json_t *record;
    json_array_foreach (records, i, record) {
        if (!matches(record, how, json_string_value(repaired), clean))
            continue;
        if (how == BY_PREFIX || !json_array_size(all))
            json_array_append(all, record);
        if (how != BY_PREFIX && record_is_live(record))
            json_array_append(live, record);
        if (how != BY_PREFIX && record_is_live(record) && field_bool(record, "here"))
            json_array_append(here, record);
    }
    if (json_array_size(here))
        return json_incref(here);
    return json_incref(json_array_size(live) ? live : all);
}

json_t *record_find(char *const *env, json_t **all, const char *typed, bool or_latest,
                    struct error *err)
{
    enum { SHOWN = 10 };
    AUTO_FREE char *clean = parse_clean(typed ? typed : "");
    json_t *named = record_is_id(clean) ? record_read(env, clean) : NULL;
    if (named)
        return named;
    const json_t *records = *all = *all ? *all : records_read(env, SIZE_MAX);
    json_auto_t *found = narrow(records, typed ? BY_ID : BY_NOTHING, typed);
    for (enum match how = BY_NAME; typed && how < BY_NOTHING && !json_array_size(found); how++) {
        json_decref(found);
        found = narrow(records, how, typed);
    }
    json_t *first = json_array_get(found, 0);
    if (json_array_size(found) == 1 && (typed || or_latest || record_is_live(first)))
        return json_incref(first);
    AUTO_TEXT struct text listed = {0};
    for (size_t i = 0; i < json_array_size(found) && i < SHOWN; i++) {
        text_printf(&listed, "\n");
        record_describe(&listed, json_array_get(found, i));
        text_printf(&listed, ": %s, on %s", field_text(json_array_get(found, i), "state"),
                    field_text(json_array_get(found, i), "host"));
    }
    if (json_array_size(found) > 1)
        error_set(err, EXIT_USAGE, "%zu jobs could be meant; give the id of one:%s",
                  json_array_size(found), text_get(&listed));
    else if (*clean && !clean[strspn(clean, "0123456789abcdef,")] &&
             strcspn(clean, ",") < SHORTEST_PREFIX)
        error_set(err, EXIT_USAGE,
                  "you have no job named '%.100s'; give a job's name or at least %d digits of its "
                  "id, and not a GPU's number; gpulaunch ps lists your jobs",
                  typed, SHORTEST_PREFIX);
    else if (typed)
        error_set(err, EXIT_USAGE, "you have no job '%.100s'; gpulaunch ps lists your jobs", typed);
    else
        error_set(err, EXIT_USAGE, "you have no running job; gpulaunch ps lists your jobs");
    return NULL;
}
