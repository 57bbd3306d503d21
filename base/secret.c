/* A text is scanned word by word, and a table of rules says whether a word is followed by a secret.
 * The rules are stricter for errors and source lines than for commands, since most of what follows
 * "password" or "token" there is code or prose. tests/unit/base/secret.c has an example for each.
 */
#include "base/secret.h"

#include "base/parse.h"
#include "base/pattern.h"

/* Lengths in bytes. */
#define SHORTEST_REMEMBERED 4    /* of a value that is hidden wherever it appears */
#define SHORTEST_INHERITED 8     /* the same, for the value of a variable */
#define SHORTEST_INSIDE_WORDS 12 /* of one that is also hidden as a part of a longer word */

#define NAME LETTERS DIGITS "_-"

/* For is_one_of, with the result of plain_name. */
#define SECRET_NAMES                                                                               \
    "*password *passwd *passphrase *secret *apikey *accesskey *secretkey *hftoken *hubtoken "      \
    "*authtoken *apitoken *bottoken *accesstoken *bearer *dbpass *sessiontoken *wandbtoken "       \
    "*wandbkey *storagekey *privatetoken *smtppass *mailpass *sshpass"
/* A model has tokens and keys too, as in --eos-token and --label-key. */
#define ALL_NAMES SECRET_NAMES " *token *key *signature sig -sig"
#define NAMES_AND_OPTIONS SECRET_NAMES " -*"

/* The parts of a setting. The first character is the last one before the name that is no space. */
#define WORD "[-_a-z0-9]+"
#define END " \t\n'\";&|"
#define QUOTED "(b?\"([^\"\n]+)|b?'([^'\n]+))"
#define ARGUMENT "(" QUOTED "|([^" END "]+))"
/* In a text, a closing bracket or a full stop belongs to the sentence. */
#define BARE "([^" END "]*[^],.)}" END "])"
#define VALUE "(" QUOTED "|" BARE ")"
/* As in name=, name = , "name": , os.environ['NAME'] = , name: str = , and Python's '--name', */
#define FIELD_NAME ".(" WORD "( ?=|['\"]:|['\"]] =|: str =)|-" WORD "['\"],) *"
#define URL "." WORD "://"
#define IN_HOST "[^/" END "]"
#define IN_PATH "[-_a-z0-9/:@]*"

/* The forms of a value. A name, such as llama-3.1-8b-instruct, has only short parts. */
#define IN_KEY "[-_a-z0-9+=./%]*"
#define RANDOM IN_KEY "[a-z0-9]{16}" IN_KEY "$|[-0-9a-f]{36}$"
/* Source code also has long names, such as ResNet50ForImageClassification, with fewer digits. */
#define HAS_DIGITS ".*([a-z]([a-z]*[0-9]){3}|([0-9][a-z]*){3}[a-z]|[0-9]{12})"
#define MIXED ".*([0-9].*[a-z]|[a-z].*[0-9])"
#define WEBHOOK_KEY RANDOM "|.*[a-z0-9]{16}|.{48}"
/* As in $TOKEN, {password}, %s, <your key> and ****. */
#define PLACEHOLDER "[${<*]|%[s(]"

static const struct rule {
    const char *names;
    const char *pattern;  /* its last group is the secret */
    const char *unless;   /* the text from the secret on must not match this */
    const char *forms[2]; /* the secret must match these */
    const char *earlier;  /* for contains_any, on the text up to the secret's end */
    bool only_commands;
    bool is_form; /* the word is not the name of a secret */
    bool is_last; /* no later rule applies to these names */
} rules[] = {
    /* A token in place of a URL's user, its password, and a webhook's path, which is all that a
     * sender needs. The errors of requests name the host first, and the path after "url:". */
    {"://", URL "(" IN_HOST "*)@", .forms = {RANDOM}, .is_form = true},
    {"://", URL "[^:/" END "]*:(" IN_HOST "*)@", .only_commands = true, .is_form = true},
    {"://", URL "[^:/" END "]*:(" IN_HOST "*)@", PLACEHOLDER, .is_form = true},
    {"://",
     URL IN_HOST "*(hooks\\.|webhook|api\\.telegram\\.org|hc-ping\\.)" IN_HOST "*/(" IN_PATH ")",
     .forms = {WEBHOOK_KEY}, .is_form = true},
    {"://", URL IN_HOST "*/(" IN_PATH ")", .forms = {WEBHOOK_KEY, "(.*/)?hooks?/|.*webhook"},
     .is_form = true},
    {"url", ".url: /(" IN_PATH ")", .forms = {WEBHOOK_KEY},
     .earlier = "hooks.|/hooks/|/hook/|webhook|api.telegram.org|hc-ping.", .is_form = true},
    /* HTTP's Authorization, sshpass, and curl -u ann:password. */
    {"basic", ":basic +" VALUE, .forms = {RANDOM}, .is_form = true},
    {"sshpass", ".sshpass -p +" ARGUMENT, PLACEHOLDER, .is_form = true},
    {"-u*", ".(-u|--user[ =]) *(\"[^\":\n]*:([^\"\n]+)|'[^':\n]*:([^'\n]+)|[^:" END "]*:" BARE ")",
     PLACEHOLDER, .earlier = "curl ", .is_form = true},

    /* In a command, a name is enough. */
    {"*", "." WORD "=" ARGUMENT, "\\$", .only_commands = true},
    {"*", FIELD_NAME QUOTED, "\\$", .only_commands = true},
    {"-* bearer", "." WORD "[ :] *" ARGUMENT, "[-$]", .only_commands = true},

    /* The query of a URL. */
    {"*", "[?&]" WORD "=" VALUE, .unless = PLACEHOLDER},
    /* Most keys are those of a dict, a cache or the store. But wandb.login has one. */
    {"key -key", "." WORD "=" QUOTED, .forms = {".{32}", HAS_DIGITS}, .is_last = true},
    {"*", "(" FIELD_NAME "|." WORD "[ :] *)" VALUE, PLACEHOLDER, .forms = {RANDOM, HAS_DIGITS}},
    {"token", FIELD_NAME QUOTED, PLACEHOLDER, .forms = {MIXED, ".{6}"}},
    {NAMES_AND_OPTIONS, FIELD_NAME QUOTED, .unless = PLACEHOLDER "|-"},
    {NAMES_AND_OPTIONS, ".(-" WORD " |" WORD ":|bearer ) *" VALUE, PLACEHOLDER,
     .forms = {MIXED, ".{6}"}},
    /* In login(password=args.password), the value is not the password itself. */
    {NAMES_AND_OPTIONS, "[^(,.]" WORD "=" BARE,
     .unless = PLACEHOLDER "|=|None\\b|[_a-z0-9]*[,.()[]|b['\"]"},
};

static struct strv remembered;

/* Makes "apikey" from apiKey, "-apikey" from --api-key, and "_apikey" from API_KEY. So _key is
 * never taken for the bare word. */
static char *plain_name(const char *word, size_t length)
{
    char *name = xcalloc(length + 1, 1);
    char *end = name;
    if (length && *word == '-')
        *end++ = '-';
    else if (memchr(word, '_', length))
        *end++ = '_';
    FOR_ARRAY (byte, word, length)
        if (!strchr("-_", *byte))
            *end++ = (char)tolower((unsigned char)*byte);
    return name;
}

static bool is_secret(const char *name, const char *value)
{
    if (!*value || !is_one_of(name, ALL_NAMES) || starts_with(value, SECRET_HIDDEN) ||
        parse_bool(value, &(bool){0}))
        return false;
    return is_one_of(name, SECRET_NAMES " token -token") || pattern_matches(value, RANDOM);
}

/* `before` is the last character before the word that is no space. */
static struct match apply(const struct rule *rule, const char *name, const char *text,
                          const char *word, char before)
{
    AUTO_FREE char *subject = xformat("%c%.8192s", before, word); /* more would be slow */
    struct match secret = pattern_match(subject, rule->pattern);
    if (!secret.length)
        return secret;
    AUTO_FREE char *value = xstrndup(secret.start, secret.length);
    bool fits =
        !starts_with(secret.start, SECRET_HIDDEN) && (rule->is_form || is_secret(name, value));
    fits &= !rule->unless || !pattern_matches(secret.start, rule->unless);
    FOR_ARRAY (form, rule->forms, COUNT_OF(rule->forms))
        fits &= !*form || pattern_matches(value, *form);
    secret.start = word + (secret.start - subject - 1);
    if (rule->earlier) {
        AUTO_FREE char *earlier = xstrndup(text, (size_t)(secret.start - text) + secret.length);
        fits &= contains_any(earlier, rule->earlier);
    }
    return fits ? secret : (struct match){0};
}

/* Returns the secret at this word of `text`: the word itself, a part of its URL, or its value. */
static struct match secret_at(const char *text, const char *word, size_t length, bool is_command)
{
    if (is_one_of(word,
                  "hf_* sk-* ghp_* gho_* ghs_* xoxb* glpat-* pypi-* github_pat_* wandb_v1_*")) {
        AUTO_FREE char *token = xstrndup(word, length);
        int capitals = 0;
        FOR_ARRAY (byte, token, length)
            capitals += isupper((unsigned char)*byte) != 0;
        if (capitals >= 4 && pattern_matches(token, RANDOM))
            return (struct match){word, length};
    }
    AUTO_FREE char *name =
        starts_with(word + length, "://") ? xstrdup("://") : plain_name(word, length);
    bool names_secret = is_one_of(name, ALL_NAMES);
    char before = ' ';
    for (const char *at = word; at > text && before == ' ';)
        before = *--at;
    struct match secret = {0};
    FOR_ARRAY (rule, rules, COUNT_OF(rules)) {
        bool applies = (rule->is_form || names_secret) && (is_command || !rule->only_commands);
        if (!applies || !is_one_of(name, rule->names))
            continue;
        secret = apply(rule, name, text, word, before);
        if (secret.length || rule->is_last)
            break;
    }
    return secret;
}

/* Returns how much of `secret` is at `at`: all of it, or a long start that ends where a line was
 * cut. Otherwise it returns 0. */
static size_t match_remembered(const char *text, const char *at, const char *secret)
{
    size_t length = 0;
    while (secret[length] && at[length] == secret[length])
        length++;
    const char *after = at + length;
    bool matches = !secret[length];
    if (length >= SHORTEST_INSIDE_WORDS)
        matches |= strchr("\n", *after) || starts_with(after, "...");
    else if ((at > text && isalnum((unsigned char)at[-1])) || isalnum((unsigned char)*after))
        matches = false;
    return matches ? length : 0;
}

/* Returns the secret if it reaches to the end of the word, as in `--password "two words"` or
 * `--password="two words"`. `option` is the word before. */
static const char *whole_value(const char *option, const char *word)
{
    if (*option == '-' && consists_of(option, NAME ".") && *word != '-') {
        AUTO_FREE char *name = plain_name(option, strlen(option));
        if (is_secret(name, word))
            return word;
    }
    size_t length = strspn(word, NAME ".");
    /* Any other word with a space may be a whole shell command. */
    if (word[length] != '=' || (*word != '-' && strchr(word, ' ')))
        return NULL;
    AUTO_FREE char *name = plain_name(word, length);
    return is_secret(name, word + length + 1) ? word + length + 1 : NULL;
}

/* Returns the first secret of `text` from `at` on. For a word of a command, `option` is what
 * option_before returns. For other text it is NULL. */
static struct match find_by_form(const char *text, const char *at, const char *option)
{
    const char *whole = option && at == text ? whole_value(option, text) : NULL;
    struct match secret = {whole, strlen(or_empty(whole))};
    while (!secret.length && (at = strpbrk(at, NAME))) {
        size_t length = strspn(at, NAME);
        secret = secret_at(text, at, length, option);
        at += length;
    }
    return secret;
}

static char *hide_by_form(const char *text, const char *option)
{
    struct text safe = {0};
    const char *rest = text;
    for (struct match secret; (secret = find_by_form(text, rest, option)).length;
         rest = secret.start + secret.length)
        text_printf(&safe, "%.*s" SECRET_HIDDEN, (int)(secret.start - rest), rest);
    text_printf(&safe, "%s", rest);
    return safe.data;
}

static char *hide_remembered(const char *text)
{
    struct text safe = {0};
    for (const char *at = text; *at;) {
        size_t length = 0;
        FOR_EACH (known, remembered)
            length = MAX(length, match_remembered(text, at, *known));
        if (length)
            text_printf(&safe, SECRET_HIDDEN);
        else
            text_add(&safe, at++, 1);
        at += length;
    }
    return text_take(&safe);
}

static const char *option_before(char *const *words, size_t i)
{
    if (i >= 2 && same_text(words[i - 2], "sshpass") && same_text(words[i - 1], "-p"))
        return "--password";
    return i ? words[i - 1] : "";
}

struct strv secret_hide_in_words(char *const *words)
{
    struct strv safe = strv_copy(NULL);
    for (size_t i = 0; words && words[i]; i++) {
        AUTO_FREE char *word = hide_by_form(words[i], option_before(words, i));
        strv_take(&safe, hide_remembered(word));
    }
    return safe;
}

char *secret_hide(const char *text)
{
    AUTO_FREE char *known = hide_remembered(text);
    return hide_by_form(known, NULL);
}

/* NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the depth of what it parses */
void secret_hide_in_json(json_t *value)
{
    const char *key;
    json_t *item;
    json_object_foreach (value, key, item) {
        if (json_is_string(item) && is_one_of(key, "message text code where output process problem "
                                                   "usage_error py_callstack")) {
            AUTO_FREE char *safe = secret_hide(json_string_value(item));
            json_string_set(item, safe);
        }
        secret_hide_in_json(item);
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        secret_hide_in_json(json_array_get(value, i));
}

void secret_remember(const char *value)
{
    bool is_long = value && strlen(value) >= SHORTEST_REMEMBERED;
    if (is_long && !strstr(SECRET_HIDDEN, value) && !strv_has(&remembered, value))
        strv_add(&remembered, value);
}

void secret_remember_words(char *const *words, bool are_variables)
{
    for (size_t i = 0; words[i]; i++) {
        struct match secret = {words[i], 0};
        while (
            (secret = find_by_form(words[i], secret.start + secret.length, option_before(words, i)))
                .length) {
            AUTO_FREE char *value = xstrndup(secret.start, secret.length);
            /* POSTGRES_PASSWORD=postgres must not hide that word in every message and command. */
            size_t shortest =
                consists_of(value, LETTERS) ? SHORTEST_INSIDE_WORDS : SHORTEST_INHERITED;
            if (!are_variables || secret.length >= shortest)
                secret_remember(value);
        }
    }
}
