#include "launcher/records/folder.h"

#include "base/abstract_socket.h"
#include "base/blocking.h"
#include "base/file.h"
#include "base/host.h"
#include "base/parse.h"
#include "launcher/console/console.h"
#include "launcher/console/table.h"

#define ID_PATTERN "[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]"
/* Reading. */
#define SHORTEST_PREFIX 4 /* of an id; otherwise `stop 2`, meant as GPU 2, could stop a job */
#define STALE_SECONDS (5 * RECORD_REWRITE_SECONDS)
/* Writing. */
#define SECONDS_FOR_THE_DISK 3
#define SYNC_AFTER 10 /* seconds; for a shorter job, fsync costs too much */
/* Removing old records. */
#define SECONDS_BETWEEN_PRUNING 3600
#define RECORDS_KEPT 1000
#define RECORD_DAYS 30

void selection_add(struct selection *selection, struct record *record)
{
    *APPEND(selection->items, selection->count) = record;
}

struct record *selection_get(const struct selection *selection, const char *id)
{
    FOR_EACH (record, *selection)
        if (same_text((*record)->id, id))
            return *record;
    return NULL;
}

void selection_free(struct selection *selection)
{
    free((void *)selection->items);
}

char *record_state_folder(char *const *env)
{
    static const char *const places[][2] = {{"GPULAUNCH_STATE_DIR", ""},
                                            {"XDG_STATE_HOME", "/gpulaunch"},
                                            {"HOME", "/.local/state/gpulaunch"}};
    FOR_ARRAY (place, places, COUNT_OF(places)) {
        const char *root = env_get(env, (*place)[0]);
        if (has_text(root))
            return xformat("%s%s", root, (*place)[1]);
    }
    return NULL;
}

/* The paths that may hold records, in the order in which a job tries them: the main folder, which
 * is "" if there is none, and two spare ones. */
static struct strv list_folders(char *const *env)
{
    AUTO_FREE char *state = record_state_folder(env);
    uint32_t mark = text_checksum(or_empty(state));
    struct strv folders = {0};
    strv_take(&folders, state ? xformat("%s/jobs-%u", state, geteuid()) : xstrdup(""));
    strv_addf(&folders, "/dev/shm/gpulaunch-jobs-%u-%08x", geteuid(), mark);
    strv_addf(&folders, "/tmp/gpulaunch-jobs-%u-%08x", geteuid(), mark);
    return folders;
}

/* The real path of one of those. NULL, with errno, unless this user owns it. */
static char *check_folder(const char *folder, bool create)
{
    struct stat info;
    if ((create && file_make_folders_with(folder, folder) < 0) || lstat(folder, &info) < 0)
        return NULL;
    errno = EACCES;
    if (!S_ISDIR(info.st_mode) || info.st_uid != geteuid())
        return NULL;
    if (create && (info.st_mode & 077) && chmod(folder, 0700) < 0)
        return NULL;
    return realpath(folder, NULL);
}

char *record_main_folder(char *const *env)
{
    AUTO_STRV struct strv folders = list_folders(env);
    return check_folder(folders.items[0], true);
}

/* The folders that exist, the last first: a record there is newer than a copy in an earlier one. */
static struct strv folders_to_read(char *const *env)
{
    AUTO_STRV struct strv all = list_folders(env);
    struct strv existing = {0};
    for (size_t i = all.count; i-- > 0;) {
        char *folder = check_folder(all.items[i], false);
        if (folder)
            strv_take(&existing, folder);
    }
    return existing;
}

bool record_is_id(const char *text)
{
    return strspn(text, "0123456789abcdef") == 8 && !text[8];
}

/* Which records a list takes. A search parses only the first members of the others. */
struct filter {
    struct strv words; /* as parse_clean leaves them; if there are any, only they count */
    bool takes_ended;
};

static bool is_wanted(const struct filter *filter, const char *id, const char *text)
{
    if (!filter->words.count) {
        if (filter->takes_ended)
            return true;
        json_auto_t *start = record_parse_start(text, "state");
        return is_one_of(field_text(start, "state"), "queued starting running");
    }
    json_auto_t *start = record_parse_start(text, "name");
    AUTO_FREE char *name = parse_clean(field_text(start, "name"));
    FOR_EACH (word, filter->words)
        if (same_text(name, *word) || strncasecmp(id, *word, strlen(*word)) == 0)
            return true;
    return false;
}

/* Returns when the record was written, or -1. Only with a NULL filter does it read what was
 * measured. */
static double load(struct record *record, const char *folder, const char *id,
                   const struct filter *filter)
{
    AUTO_FREE char *path = xformat("%s/%s.json", folder, id);
    AUTO_FREE char *text = file_read("%s", path);
    struct stat info;
    if (!text || (filter && !is_wanted(filter, id, text)) || stat(path, &info) < 0)
        return -1;
    json_auto_t *object = filter ? record_parse_start(text, NULL) : json_loads(text, 0, NULL);
    record_free(record);
    if (!record_from_json(record, object) || !same_text(record->id, id))
        return -1;
    record->here = same_text(record->place, host_namespace_id(0).text);
    if (record->measured_at < 0)
        record->measured_at = (double)info.st_mtime;
    return fmax(0, (double)info.st_mtime);
}

/* A record may say that its job is alive when it is not. */
static enum job_state true_state(const struct record *record, double written)
{
    if (!record_is_live(record))
        return record->state;
    if (record->here) {
        struct label lock = make_label(JOB_LOCK_PREFIX "%s", record->id);
        return abstract_is_listening(lock.text) ? record->state : JOB_LOST;
    }
    double age = clock_read(CLOCK_REALTIME) - written;
    /* This host has rebooted. Another host with our name would have written since our boot. */
    if (same_text(record->host, host_name()) && !host_same_boot(record->place) &&
        age > clock_read(CLOCK_BOOTTIME))
        return JOB_LOST;
    if (age >= STALE_SECONDS)
        return JOB_UNKNOWN;
    return record->state;
}

/* `result` changes only on success. */
static bool read_one(struct record *result, const struct strv *folders, const char *id,
                     const struct filter *filter)
{
    FOR_EACH (folder, *folders) {
        AUTO_RECORD struct record record = {0};
        double written = load(&record, *folder, id, filter);
        if (written < 0)
            continue;
        enum job_state state = true_state(&record, written);
        /* It may have ended normally since it was read. */
        if (state != record.state && load(&record, *folder, id, filter) < 0)
            continue;
        if (state != record.state && record_is_live(&record)) {
            record.state = state;
            record.last_seen = written;
        }
        record_free(result);
        *result = record;
        record = (struct record){0};
        return true;
    }
    return false;
}

struct dated {
    double date; /* it comes first, so that compare_doubles sorts these */
    struct label id;
};

/* The ids of the records in these folders, the last written first. */
static struct strv list_ids(const struct strv *folders)
{
    AUTO_FREE struct dated *found = xcalloc(1, sizeof *found); /* qsort does not take NULL */
    size_t count = 0;
    FOR_EACH (folder, *folders) {
        AUTO_STRV struct strv paths = file_glob(*folder, ID_PATTERN ".json");
        struct stat info;
        FOR_EACH (path, paths)
            if (stat(*path, &info) == 0)
                *APPEND(found, count) =
                    (struct dated){(double)info.st_mtime + ((double)info.st_mtim.tv_nsec / 1e9),
                                   make_label("%.8s", path_name(*path))};
    }
    qsort(found, count, sizeof *found, compare_doubles);
    struct strv ids = {0};
    while (count--)
        if (folders->count == 1 || !strv_has(&ids, found[count].id.text))
            strv_add(&ids, found[count].id.text);
    return ids;
}

bool record_read(struct record *record, char *const *env, const char *id)
{
    AUTO_STRV struct strv folders = folders_to_read(env);
    return read_one(record, &folders, id, NULL);
}

struct record *records_keep(struct records *records, struct record *record)
{
    struct record *kept = xcalloc(1, sizeof *kept);
    *kept = *record;
    *record = (struct record){0};
    selection_add(&records->all, kept);
    return kept;
}

/* Whether this is the record of one host of a job with --hosts, and that job's record tells of it.
 */
static bool is_covered(const struct record *part, const struct strv *folders)
{
    AUTO_RECORD struct record whole = {0};
    if (!*part->part_of ||
        !read_one(&whole, folders, part->part_of, &(struct filter){.takes_ended = true}))
        return false;
    return whole.state < JOB_LOST && (record_is_live(&whole) || !record_is_live(part));
}

void records_read(struct records *records, size_t most_ended)
{
    AUTO_STRV struct strv folders = folders_to_read(records->env);
    AUTO_STRV struct strv ids = list_ids(&folders);
    size_t known = records->all.count;
    struct filter filter = {0};
    FOR_EACH (word, records->typed) {
        json_auto_t *as_stored = encode_text(*word);
        strv_take(&filter.words, parse_clean(json_string_value(as_stored)));
    }
    for (size_t i = 0, ended = 0; i < ids.count; i++) {
        AUTO_RECORD struct record record = {0};
        filter.takes_ended = filter.words.count || ended < most_ended;
        if (selection_get(&(struct selection){records->all.items, known}, ids.items[i]) ||
            !read_one(&record, &folders, ids.items[i], &filter) || is_covered(&record, &folders))
            continue;
        ended += !record_is_live(&record);
        if (record_is_live(&record) || filter.takes_ended)
            records_keep(records, &record);
    }
    strv_free(&filter.words);
    records->is_listed = true;
}

void records_free(struct records *records)
{
    FOR_EACH (record, records->all) {
        record_free(*record);
        free(*record);
    }
    selection_free(&records->all);
}

/* Names are compared as parse_clean leaves them only if no job has the name as it was typed. */
struct selection records_named(const struct records *records, const char *typed)
{
    struct selection named = {0};
    FOR_EACH (job, records->all)
        if (!typed || (*typed && same_text((*job)->name, typed)))
            selection_add(&named, *job);
    AUTO_FREE char *clean = parse_clean(typed);
    if (named.count || !*clean)
        return named;
    FOR_EACH (job, records->all) {
        AUTO_FREE char *name = parse_clean((*job)->name);
        if (same_text(name, clean))
            selection_add(&named, *job);
    }
    return named;
}

int first_launched_first(const void *a, const void *b)
{
    return compare_doubles(&(*(struct record *const *)a)->created,
                           &(*(struct record *const *)b)->created);
}

struct selection records_live(const struct records *records, const char *typed)
{
    AUTO_SELECTION struct selection named = records_named(records, typed);
    struct selection live = {0};
    FOR_EACH (job, named)
        if (record_is_live(*job) && (typed || (*job)->here))
            selection_add(&live, *job);
    if (live.count)
        qsort((void *)live.items, live.count, sizeof *live.items, first_launched_first);
    return live;
}

/* The higher the number, the more likely it is that this job is meant. */
static int preference(const struct record *job, enum job_choice choice)
{
    if (!record_is_live(job))
        return 0;
    bool runs = choice != CHOOSE_ONLY_LIVE && job->state != JOB_QUEUED;
    return 1 + job->here + (2 * runs);
}

/* The most preferred live jobs, or else the job that was written last. */
static struct selection narrow(const struct selection *jobs, enum job_choice choice)
{
    struct selection found = {0};
    int best = -1;
    FOR_EACH (job, *jobs) {
        int score = preference(*job, choice);
        if (score > best) {
            best = score;
            found.count = 0;
        }
        if (score == best && (score || !found.count))
            selection_add(&found, *job);
    }
    return found;
}

static void ask_to_choose(const struct selection *found, const char *in_common, const char *command,
                          struct error *err)
{
    enum { SHOWN = 10, COLUMNS = 40 };
    AUTO_DIFFERENCES struct differences scripts = {0};
    FOR_EACH (job, *found)
        differences_add_command(&scripts, &(*job)->command);
    AUTO_TEXT struct text listed = {0};
    for (size_t i = 0; i < found->count && i < SHOWN; i++) {
        const struct record *job = found->items[i];
        text_printf(&listed, "\ngpulaunch %s %s  # ", command, job->id);
        if (*job->name)
            text_printf(&listed, "%s, ", job->name);
        text_printf(&listed, "%s", job_state_names[job->state]);
        if (!same_text(job->host, host_name()))
            text_printf(&listed, " on %s", job->host);
        AUTO_FREE char *script = differences_fit(&scripts, i, COLUMNS);
        text_printf(&listed, ": %s", script);
    }
    if (found->count > SHOWN)
        text_printf(&listed, "\nand %zu more, which gpulaunch ps lists", found->count - SHOWN);
    error_set(err, EXIT_USAGE, "%zu jobs %s; give the id of one:%s", found->count, in_common,
              listed.data);
}

struct record *record_find(struct records *records, const char *command, const char *typed,
                           enum job_choice choice, struct error *err)
{
    AUTO_FREE char *clean = parse_clean(typed);
    struct record by_id = {0};
    struct record *job = selection_get(&records->all, clean);
    if (job)
        return job;
    if (record_is_id(clean) && record_read(&by_id, records->env, clean))
        return records_keep(records, &by_id);
    if (!records->is_listed)
        records_read(records, choice == CHOOSE_RUNNING_OR_LAST);

    AUTO_SELECTION struct selection named = records_named(records, typed);
    AUTO_SELECTION struct selection found = narrow(&named, choice);
    const char *in_common = typed ? "have this name" : "are running or queued";
    if (!found.count && strlen(clean) >= SHORTEST_PREFIX) {
        in_common = "have an id with this prefix";
        FOR_EACH (other, records->all)
            if (strncasecmp((*other)->id, clean, strlen(clean)) == 0)
                selection_add(&found, *other);
    }
    if (found.count == 1 && record_read(*found.items, records->env, (*found.items)->id))
        return *found.items;
    if (found.count > 1)
        ask_to_choose(&found, in_common, command, err);
    else if (*clean && consists_of(clean, HEX_DIGITS ",") && strcspn(clean, ",") < SHORTEST_PREFIX)
        error_set(err, EXIT_USAGE,
                  "you have no job named '%.100s'; give a job's name or at least %d digits of its "
                  "id, and not a GPU's number; gpulaunch ps lists your jobs",
                  typed, SHORTEST_PREFIX);
    else if (typed)
        error_set(err, EXIT_USAGE, "you have no job '%.100s'; gpulaunch ps lists your jobs", typed);
    else
        error_set(err, EXIT_USAGE,
                  choice == CHOOSE_RUNNING_OR_LAST
                      ? "you have no recorded job; start one, as with gpulaunch --gpus 0,1 train.py"
                      : "you have no running job; gpulaunch ps lists your jobs");
    return NULL;
}

struct record_writer {
    struct blocking call;
    char *const *env;
    const char *id;
    /* The supervisor sets these three. */
    _Atomic(char *) pending;
    atomic_bool is_queued, needs_sync;
    /* Only the thread uses the rest. */
    char *text;
    char *path;    /* where it was last saved, or NULL */
    bool is_spare; /* that is in a spare folder */
    bool is_saved; /* false if it must be tried again soon */
    bool warned;
    double due;
};

/* All zero if the file is not there, and a size of 1 if that is not known. */
static struct stat look_at(const char *folder, const char *id, const char *suffix)
{
    AUTO_FREE char *path = xformat("%s/%s%s", folder, id, suffix);
    struct stat info;
    return lstat(path, &info) == 0 ? info : (struct stat){.st_size = errno != ENOENT};
}

/* Removes the records that have not been written for RECORD_DAYS, or are beyond the newest
 * RECORDS_KEPT. It uses the files' dates, so damaged records are removed too. Output is never
 * removed, and neither is its record. */
static void prune(char *folder)
{
    AUTO_FREE char *stamp = xformat("%s/.pruned", folder);
    if (labs(time(NULL) - look_at(folder, "", ".pruned").st_mtime) < SECONDS_BETWEEN_PRUNING)
        return;
    file_write_and_rename(stamp, "", 0600, false);
    AUTO_STRV struct strv paths = file_glob(folder, ID_PATTERN ".*");
    AUTO_STRV struct strv ids = list_ids(&(struct strv){&folder, 1});
    const struct strv newest = {ids.items, RECORDS_KEPT};
    AUTO_STRV struct strv alive = {0};
    abstract_list(&alive, JOB_LOCK_PREFIX, 0);
    time_t oldest = time(NULL) - (RECORD_DAYS * 86400L);
    FOR_EACH (path, paths) {
        AUTO_FREE char *id = copy_until(path_name(*path), ".");
        const char *suffix = path_name(*path) + strlen(id);
        bool is_old = look_at(folder, id, ".json").st_mtime < oldest &&
                      look_at(folder, id, suffix).st_mtime < oldest;
        bool is_surplus =
            same_text(suffix, ".json") && ids.count > RECORDS_KEPT && !strv_has(&newest, id);
        if ((is_old || is_surplus) && is_one_of(suffix, ".json* .log") && !strv_has(&alive, id) &&
            !look_at(folder, id, ".log").st_size)
            unlink(*path);
    }
}

static int replace(const char *path, const char *text, bool sync)
{
    if (file_write_and_rename(path, text, 0600, sync) == 0)
        return 0;
    int cause = errno;
    /* On a full disk, overwrite the record in place: its own block is the only free space. */
    struct stat old;
    if ((cause == ENOSPC || cause == EDQUOT) && stat(path, &old) == 0) {
        size_t room = (size_t)old.st_blocks * 512;
        json_auto_t *start = record_parse_start(text, NULL);
        AUTO_FREE char *shorter = encode_line(start);
        AUTO_FREE char *padded =
            xformat("%-*s", (int)old.st_size, strlen(text) <= room ? text : shorter);
        if (strlen(padded) <= room && file_write(path, O_NOFOLLOW, padded) == 0)
            return 0;
    }
    errno = cause;
    return -1;
}

static bool save_in(struct record_writer *writer, const char *wanted, bool is_spare)
{
    AUTO_FREE char *folder = check_folder(wanted, true);
    if (!folder)
        return false;
    AUTO_FREE char *path = xformat("%s/%s.json", folder, writer->id);
    if (replace(path, writer->text, writer->needs_sync && !is_spare) < 0)
        return false;
    /* Readers prefer a spare folder, so no older copy may stay in one. */
    if (writer->is_spare && !same_text(writer->path, path))
        unlink(writer->path);
    set_text(&writer->path, path);
    writer->is_spare = is_spare;
    prune(folder);
    return true;
}

/* Returns false if it must be tried again soon. */
static bool save(struct record_writer *writer)
{
    AUTO_FREE char *state = record_state_folder(writer->env);
    AUTO_STRV struct strv folders = list_folders(writer->env);
    if (save_in(writer, folders.items[0], false))
        return true;
    int cause = errno;
    bool is_saved =
        save_in(writer, folders.items[1], true) || save_in(writer, folders.items[2], true);
    if (!state) /* there is no HOME, as in many containers, and that is no failure */
        return is_saved;
    AUTO_FREE char *result = is_saved
                                 ? xformat("it is in '%s', which only this host sees", writer->path)
                                 : xstrdup("it runs, but ps will not list it");
    if (!writer->warned)
        say_warning("cannot keep a record of job %s in '%s': %s; %s; GPULAUNCH_STATE_DIR names "
                    "another folder",
                    writer->id, state, strerror(cause), result);
    writer->warned = true;
    return false;
}

static void keep_record(void *context)
{
    struct record_writer *writer = context;
    char *changed = atomic_exchange(&writer->pending, NULL);
    if (changed) {
        free(writer->text);
        writer->text = changed;
    }
    double now = clock_now();
    bool is_due = changed || now >= writer->due;
    if (is_due || (writer->is_saved && access(writer->path, F_OK) < 0)) {
        bool date_is_enough = !changed && writer->is_saved && writer->is_queued;
        if (!date_is_enough || utimensat(AT_FDCWD, writer->path, NULL, 0) < 0)
            writer->is_saved = save(writer);
        writer->due = now + (writer->is_saved ? RECORD_REWRITE_SECONDS : SECONDS_FOR_THE_DISK);
    }
    /* Hundreds of jobs may be queued, so those wake seldom. */
    writer->call.every = writer->is_queued ? writer->due - now : 1;
}

struct record_writer *record_writer_new(char *const *env, const char *id)
{
    struct record_writer *writer = xcalloc(1, sizeof *writer);
    *writer = (struct record_writer){{.work = keep_record}, env, .id = id};
    return writer;
}

void record_write(struct record_writer *writer, const struct record *record)
{
    json_auto_t *object = record_to_json(record);
    writer->is_queued = record->state == JOB_QUEUED;
    /* A thousand launchers may be starting on one disk, so a live job's time counts from the start
     * of its ranks. How a job ended is worth a sync even if it only waited. */
    double since = record_is_live(record) ? record->started : record->created;
    writer->needs_sync = since > 0 && clock_read(CLOCK_REALTIME) > since + SYNC_AFTER;
    free(atomic_exchange(&writer->pending, encode_line(object)));
    blocking_run(&writer->call);
}

void record_flush(struct record_writer *writer)
{
    if (!blocking_await(&writer->call, SECONDS_FOR_THE_DISK))
        say_warning("the job's record is not written after %d s; its file system may be stuck",
                    SECONDS_FOR_THE_DISK);
}
