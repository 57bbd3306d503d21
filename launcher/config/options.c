#include "launcher/config/options.h"

#include <fnmatch.h>

#define JOB_HELP "JOB is an id, its first digits, or a --name. With one job it may be left out.\n"

const struct command_spec command_specs[COMMAND_COUNT + 1] = {
#define COMMAND(id, function, ...) {.name = __VA_ARGS__},
#include "launcher/config/commands.def"
};

const struct option_spec option_specs[OPTION_COUNT + 1] = {
#define OPTION(id, name, letter, value, flags, help, ...) {name, letter, value, flags, help},
#include "launcher/config/options.def"
};

const char *const option_sections[OPTION_COUNT] = {
#define SECTION(id, title) [OPT_##id] = (title),
#define OPTION(...)
#include "launcher/config/options.def"
};

int command_find(const char *word)
{
    AUTO_FREE char *name = copy_until(word, "\r");
    for (int id = 0; id < COMMAND_COUNT; id++)
        if (same_text(name, command_specs[id].name))
            return id;
    return -1;
}

/* Makes "min-free" from "--min_free=20G". */
static char *long_name(const char *word)
{
    char *name = copy_until(word + strspn(word, "-"), "=\r");
    for (char *c = name; (c = strchr(c, '_'));)
        *c = '-';
    return name;
}

int option_find(const char *word)
{
    AUTO_FREE char *name = long_name(word);
    for (int id = 0; starts_with(word, "--") && id < OPTION_COUNT; id++)
        if (same_text(name, option_specs[id].name))
            return id;
    return -1;
}

bool option_applies(const struct option_spec *spec, enum command command)
{
    if (command == ANY_COMMAND || spec->flags & (1U << command))
        return true;
    return (command == COMMAND_RUN || command == COMMAND_RERUN) && !(spec->flags & NOT_RUN);
}

bool option_needs_value(const struct option_spec *spec)
{
    return spec->value && !(spec->flags & OPTIONAL_VALUE);
}

void option_add_word(struct strv *words, enum option_id id, const char *value)
{
    const struct option_spec *spec = &option_specs[id];
    strv_addf(words, "--%s%s%s", spec->name, option_needs_value(spec) || *value ? "=" : "", value);
}

/* Hints */

#define GPU_COUNT_HINT "--gpus auto:N" /* hint_for fills in the number */

/* Each row has a pattern for fnmatch, and then the command that is meant, or advice. The first row
 * that matches wins. */
static const char *const hints[][2] = {
    {"*\r*", "the name contains a carriage return: save the shell script with Unix line endings"},
    {" *", "the name begins with a blank, as after a backslash that is not the last character of "
           "its line"},
    {"\xe2\x80[\x93\x94]*", "it begins with a typographic dash: an option begins with two hyphens"},
    {"--@(n?(p)*([0-9])|num-gpu?(s)|n?(-)gpu?(s)|gpu-count|gpus-per-node)", GPU_COUNT_HINT},
    {"--tail", "for the last lines, write logs -n N"},
    {"@(doctor|diagnose)", "check"},
    {"@(status|list|ls|jobs|top|queue|squeue)", "ps"},
    {"@(info|describe|inspect|stats)", "show"},
    {"@(log|tail|attach|output)", "logs"},
    {"@(stack|dump|where)", "stacks"},
    {"@(kill|cancel|scancel|abort)", "stop"},
    {"@(join|await)", "wait"},
    {"@(restart|retry|resubmit|requeue)", "rerun"},
    {"cleanup", "clean"},
    {"@(man|usage)", "help"},
};

static const char *find_hint(const char *word)
{
    for (size_t i = 0; i < COUNT_OF(hints); i++)
        if (fnmatch(hints[i][0], word, FNM_EXTMATCH) == 0)
            return hints[i][1];
    return NULL;
}

int command_guess(const char *word)
{
    AUTO_FREE char *name = copy_until(word, "\r");
    int command = command_find(text_or(find_hint(name), name));
    for (int id = 0; command < 0 && id < COMMAND_COUNT; id++)
        if (strlen(name) > 3 && parse_distance(name, command_specs[id].name) <= 1)
            command = id;
    return command;
}

char *hint_for(const char *word, const char *value)
{
    const char *hint = find_hint(word);
    if (same_text(hint, GPU_COUNT_HINT)) {
        int count = 2;
        parse_int(value, 1, INT_MAX, &count);
        return xformat("for %d idle GPU%s, write --gpus auto:%d", count, plural((size_t)count),
                       count);
    }
    if (hint && command_find(hint) < 0)
        return xstrdup(hint);
    if (command_find(word) >= 0)
        return xstrdup("a gpulaunch command must be the first word, before any option");
    int command = command_guess(word);
    if (command >= 0)
        return xformat("did you mean gpulaunch %s?", command_specs[command].name);
    if (!starts_with(word, "--"))
        return NULL;
    const char *names[OPTION_COUNT + 1] = {0};
    for (int id = 0; id < OPTION_COUNT; id++)
        names[id] = option_specs[id].name;
    const char *nearest = parse_nearest(word + 2, names);
    return nearest ? xformat("did you mean --%s?", nearest) : NULL;
}

bool ends_in_blank(const char *word)
{
    const char *blank = strpbrk(word, " \t");
    if (!blank)
        return same_text(word, "\r");
    return !blank[1] || same_text(blank + 1, "\r");
}

/* The command line */

static struct parser {
    struct options *options;
    enum command command;
    const char *word;  /* the option that is being read */
    char *const *rest; /* the words after it */
    struct error *err;
} parser;

/* Where else to look. */
static struct label see_help(void)
{
    if (parser.command == COMMAND_RUN)
        return make_label("the script's own options go after the script; see --help-all");
    return make_label("see gpulaunch help %s", command_specs[parser.command].name);
}

static int unknown_option(void)
{
    AUTO_FREE char *name = long_name(parser.word);
    AUTO_FREE char *option = xformat("--%s", name);
    AUTO_FREE char *hint = hint_for(option, text_or(strpbrk(parser.word, DIGITS), *parser.rest));
    return FAIL(parser.err, EXIT_USAGE, "unknown option '%s'; %s", parser.word,
                text_or(hint, see_help().text));
}

/* A dash alone, and a negative number, are values. */
static bool is_option(const char *word)
{
    return word[0] == '-' && !strchr(DIGITS ".", word[1]);
}

/* The shell splits an unquoted `--gpus 1, 2, 3` into three words. Returns whether the first of
 * `words` is a further piece of `list`. */
static bool continues_list(const char *list, char *const *words)
{
    if (!*words)
        return false;
    /* After `clean --gpus 0,1` a number is a pid. */
    bool is_complete = *list && !strchr(",-", list[strlen(list) - 1]);
    if (parser.command == COMMAND_CLEAN && is_complete && strspn(*words, DIGITS))
        return false;
    /* A dash needs the end of its range, or else it is the script on standard input. */
    if (same_text(*words, "-"))
        words++;
    if (!*words || same_text(*words, "-") || !gpu_list_continues(*words))
        return false;
    /* A launch's last word is its script. */
    return words[1] || !command_specs[parser.command].launches;
}

static void set_value(int id, const char *value, struct label source)
{
    set_text(&parser.options->values[id], value);
    parser.options->sources[id] = source;
    if (id == OPT_ENV)
        strv_add(&parser.options->env, value);
}

/* `value` is the one that the option's own word holds, or NULL. */
static int take_value(int id, const char *value)
{
    const struct option_spec *spec = &option_specs[id];
    if (!spec->value && value)
        return FAIL(parser.err, EXIT_USAGE, "--%s is a switch and takes no value; leave out '=%s'",
                    spec->name, value);
    if (!value && option_needs_value(spec)) {
        value = *parser.rest++;
        if (!value || (is_option(value) && !strchr(value, ' ') && id != OPT_RESTART_ARGS))
            return FAIL(parser.err, EXIT_USAGE, "--%s needs a value: --%s %s", spec->name,
                        spec->name, spec->value);
    }
    AUTO_TEXT struct text whole = {0};
    text_printf(&whole, "%s", or_empty(value));
    while (id == OPT_GPUS && continues_list(whole.data, parser.rest))
        text_printf(&whole, " %s", *parser.rest++);
    set_value(id, whole.data, make_label("--%s", spec->name));
    return 0;
}

/* One word can hold several switches, and then one option with its value: -mt3 or -mt=3. */
static int take_letters(void)
{
    for (const char *letter = parser.word + 1; *letter && *letter != '\r'; letter++) {
        int id = 0;
        while (id < OPTION_COUNT && option_specs[id].letter != *letter)
            id++;
        /* In a launch, -n and -np are meant as mpirun's. */
        bool uses_gpus = command_specs[parser.command].uses_gpus;
        if (id == OPTION_COUNT || (id == OPT_LINES && uses_gpus))
            return unknown_option();
        if (option_specs[id].value && letter[1] == '=')
            return take_value(id, letter + 2);
        if (option_specs[id].value)
            return take_value(id, text_or(letter + 1, NULL));
        take_value(id, NULL);
    }
    return 0;
}

static int take_option(void)
{
    if (!starts_with(parser.word, "--"))
        return take_letters();
    const char *value = after_prefix(strchr(parser.word, '='), "=");
    int found = option_find(parser.word);
    if (found >= 0)
        return take_value(found, value);
    /* Only torchrun's options may be abbreviated. */
    AUTO_FREE char *name = long_name(parser.word);
    AUTO_TEXT struct text matches = {0};
    FOR_ARRAY (spec, option_specs, OPTION_COUNT)
        if (*name && (spec->flags & TORCHRUN) && starts_with(spec->name, name))
            text_item(&matches, " or ", "--%s", spec->name);
    if (!matches.data)
        return unknown_option();
    if (strchr(matches.data, ' '))
        return FAIL(parser.err, EXIT_USAGE, "'%s' is ambiguous: write %s", parser.word,
                    matches.data);
    return take_value(option_find(matches.data), value);
}

static int refuse_option(const struct option_spec *spec)
{
    if (option_applies(spec, COMMAND_RUN))
        return FAIL(parser.err, EXIT_USAGE, "%s does not take --%s; %s",
                    command_specs[parser.command].name, spec->name, see_help().text);
    AUTO_TEXT struct text takers = {0};
    for (enum command other = 0; other < COMMAND_COUNT; other++)
        if (option_applies(spec, other))
            text_item(&takers, " and ", "gpulaunch %s", command_specs[other].name);
    return FAIL(parser.err, EXIT_USAGE, "--%s is an option of %s; %s", spec->name, takers.data,
                see_help().text);
}

/* Variables */

static struct label variable_name(const struct option_spec *spec)
{
    struct label name =
        make_label("%s_%s", spec->flags & TORCHRUN ? "PET" : "GPULAUNCH", spec->name);
    for (char *c = name.text; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper(*c));
    return name;
}

int option_of_variable(const char *entry)
{
    if (starts_with(entry, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT="))
        return OPT_SHUTDOWN_TIMEOUT;
    if (starts_with(entry, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE="))
        return OPT_LOG_LINE_PREFIX_TEMPLATE;
    for (int id = 0; is_one_of(entry, "PET_* GPULAUNCH_*") && id < OPTION_COUNT; id++) {
        const struct option_spec *spec = &option_specs[id];
        if (!(spec->flags & (NO_VARIABLE | NOT_RUN)) &&
            starts_with(after_prefix(entry, variable_name(spec).text), "="))
            return id;
    }
    return -1;
}

struct strv option_variables(char *const *env)
{
    struct strv found = strv_copy(NULL);
    for (; *env; env++) {
        int id = option_of_variable(*env);
        if (id >= 0 && id != OPT_GPUS)
            strv_add(&found, *env);
    }
    return found;
}

static int take_variable(int id, char *const *env)
{
    const struct option_spec *spec = &option_specs[id];
    enum command command = parser.command;
    if ((spec->flags & NO_VARIABLE) || (command != COMMAND_PS && id == OPT_ALL))
        return 0;
    /* Under rerun the launch reads them, once they are as the job had them. Under exec, PET_
     * variables are meant for the launcher that the command starts. */
    if (command == COMMAND_RERUN || (command == COMMAND_EXEC && (spec->flags & TORCHRUN)))
        return 0;
    struct label name = variable_name(spec);
    const char *value = env_get(env, name.text);
    /* Kubeflow turns a switch on with an empty PET_ variable. An empty GPULAUNCH_ variable counts
     * as unset, except GPULAUNCH_GPUS: a default there could use someone else's GPU. */
    bool may_be_empty = (spec->flags & TORCHRUN) || id == OPT_GPUS;
    if (!value || (!*value && !may_be_empty))
        return 0;
    bool on = true;
    if (!spec->value && *value) {
        if (!parse_bool(value, &on) && !parse_int(value, 1, 9999, &(int){0}))
            return FAIL(parser.err, EXIT_USAGE, "%s='%s' is neither on nor off; use 1 or 0",
                        name.text, value);
        value = "";
    }
    if (on)
        set_value(id, value, name);
    return 0;
}

int options_parse(struct options *options, enum command command, char *const *args,
                  char *const *env, struct error *err)
{
    *options = (struct options){.command = command, .operands = strv_copy(NULL)};
    parser = (struct parser){options, command, .rest = args, err};
    while ((parser.word = *parser.rest++) && !same_text(parser.word, "--")) {
        if (is_option(parser.word)) {
            if (take_option() < 0)
                return -1;
            continue;
        }
        strv_add(&options->operands, parser.word);
        /* As under torchrun, a "--" just after the script is dropped, unless one was before it. */
        if (command_specs[command].has_nodes && same_text(*parser.rest, "--"))
            parser.rest++;
        if (command_specs[command].uses_gpus)
            break;
    }
    options->before_dashes = options->operands.count;
    if (parser.word)
        strv_add_all(&options->operands, parser.rest);
    for (int id = 0; id < OPTION_COUNT; id++) {
        bool applies = option_applies(&option_specs[id], command);
        if (options->values[id] && !applies)
            return refuse_option(&option_specs[id]);
        if (!options->values[id] && applies && take_variable(id, env) < 0)
            return -1;
    }
    return 0;
}

void options_free(struct options *options)
{
    strv_free(&options->operands);
    strv_free(&options->env);
    FOR_ARRAY (value, options->values, OPTION_COUNT)
        free_at(value);
}
