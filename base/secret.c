#include "base/secret.h"

#include "base/parse.h"
#include "base/text.h"

#define DIGITS "0123456789"
#define NAME "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_-" DIGITS
#define END_OF_VALUE " \t\n'\";&|"
#define SHORTEST_REMEMBERED 4
#define SHORTEST_INSIDE_WORDS 12
#define SHORTEST_RANDOM 16

static struct strv remembered;

/* A name, such as llama-3.1-8b-instruct, has only short parts. */
static bool looks_random(const char *value, size_t length)
{
    size_t longest = 0;
    for (size_t i = 0, run = 0; i < length; i++) {
        run = isalnum((unsigned char)value[i]) ? run + 1 : 0;
        longest = run > longest ? run : longest;
    }
    bool is_uuid = length == 36 && strspn(value, DIGITS "abcdef-") >= length;
    return (longest >= SHORTEST_RANDOM || is_uuid) && strspn(value, NAME "+=./") >= length;
}

/* By whole words, with any separators and in any case: --hf-token, HF_TOKEN and hfToken. */
static bool name_ends_in(const char *name, size_t length, const char *ending)
{
    const char *at = name + length;
    for (const char *letter = ending + strlen(ending); letter > ending;) {
        while (at > name && strchr("-_", at[-1]))
            at--;
        if (at == name || tolower((unsigned char)*--at) != *--letter)
            return false;
    }
    return true;
}

static bool is_secret(const char *name, size_t name_length, const char *value, size_t length)
{
    static const char *const always[] = {"password",    "passwd",    "passphrase", "secret",
                                         "apikey",      "accesskey", "secretkey",  "hftoken",
                                         "hubtoken",    "authtoken", "apitoken",   "bottoken",
                                         "accesstoken", "bearer",    "dbpass",     "sessiontoken",
                                         "wandbtoken",  "wandbkey",  "storagekey"};
    AUTO_FREE char *copy = xstrndup(value, length);
    if (!length || starts_with(value, SECRET_HIDDEN) || parse_bool(copy, &(bool){0}))
        return false;
    for (size_t i = 0; i < COUNT_OF(always); i++)
        if (name_ends_in(name, name_length, always[i]))
            return true;
    /* A model has tokens and keys too: --eos-token, --label-key. */
    bool token = name_ends_in(name, name_length, "token");
    if (token && name_length - strspn(name, "-") == strlen("token"))
        return true;
    return (token || name_ends_in(name, name_length, "key")) && looks_random(value, length);
}

static bool has_token_prefix(const char *word, size_t length)
{
    static const char *const prefixes[] = {"hf_",  "sk-",    "ghp_",  "gho_",        "ghs_",
                                           "xoxb", "glpat-", "pypi-", "github_pat_", "wandb_v1_"};
    size_t capitals = 0;
    for (size_t i = 0; i < length; i++)
        capitals += isupper((unsigned char)word[i]) != 0;
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (starts_with(word, prefixes[i]))
            return capitals >= 4 && looks_random(word, length);
    return false;
}

struct span {
    const char *start;
    size_t length; /* 0 for none */
};

/* The secret at `at`: the word itself, the password in its URL, or the value after it. */
static struct span secret_at(const char *at, size_t length)
{
    const char *after = at + length;
    if (has_token_prefix(at, length))
        return (struct span){at, length};
    if (starts_with(after, "://")) {
        const char *user = after + strlen("://");
        const char *end = memrchr(user, '@', strcspn(user, "/" END_OF_VALUE));
        const char *colon = end ? memchr(user, ':', (size_t)(end - user)) : NULL;
        if (colon)
            return (struct span){colon + 1, (size_t)(end - colon) - 1};
        return end && looks_random(user, (size_t)(end - user))
                   ? (struct span){user, (size_t)(end - user)}
                   : (struct span){0};
    }
    bool takes_next = *at == '-' || strncasecmp(at, "Bearer ", strlen("Bearer ")) == 0;
    bool in_json = (*after == '"' || *after == '\'') && after[1] == ':';
    const char *value = in_json ? after + 2 + strspn(after + 2, " ") : after + 1;
    if (in_json ? *value != *after
                : *after != '=' && !(*after == ' ' && takes_next && *value != '-'))
        return (struct span){0};
    if (*value == '$' || starts_with(value, "\"$")) /* a shell's variable */
        return (struct span){0};
    bool quoted = *value == '\'' || *value == '"';
    size_t size =
        quoted ? (size_t)(strchrnul(value + 1, *value) - value) - 1 : strcspn(value, END_OF_VALUE);
    value += quoted;
    return is_secret(at, length, value, size) ? (struct span){value, size} : (struct span){0};
}

static void cut(struct text *out, const char *from, struct span secret, struct strv *found)
{
    text_add(out, from, (size_t)(secret.start - from));
    text_printf(out, SECRET_HIDDEN);
    strv_addf(found, "%.*s", (int)secret.length, secret.start);
}

/* A word may be a whole shell command. */
static void hide_in_word(struct text *out, const char *word, struct strv *found)
{
    while (*word) {
        size_t length = strspn(word, NAME);
        struct span secret = length ? secret_at(word, length) : (struct span){0};
        if (secret.length) {
            cut(out, word, secret, found);
            word = secret.start + secret.length;
        } else {
            length += strcspn(word + length, NAME);
            text_add(out, word, length);
            word += length;
        }
    }
}

static struct strv hide_in_words(char *const *words, struct strv *found)
{
    struct strv safe = strv_copy(NULL);
    for (size_t i = 0; words && words[i]; i++) {
        const char *word = words[i];
        const char *option = i ? words[i - 1] : "";
        const char *equals = word + strspn(word, NAME ".");
        AUTO_TEXT struct text out = {0};
        if (*option == '-' && !option[strspn(option, NAME ".")] && *word != '-' &&
            is_secret(option, strlen(option), word, strlen(word)))
            cut(&out, word, (struct span){word, strlen(word)}, found);
        else if (*equals == '=' && (*word == '-' || !strchr(word, ' ')) &&
                 is_secret(word, (size_t)(equals - word), equals + 1, strlen(equals + 1)))
            cut(&out, word, (struct span){equals + 1, strlen(equals + 1)}, found);
        else
            hide_in_word(&out, word, found);
        AUTO_FREE char *hidden = secret_hide(text_get(&out));
        strv_add(&safe, hidden);
    }
    return safe;
}

struct strv secret_hide_in_words(char *const *words)
{
    AUTO_STRV struct strv found = {0};
    return hide_in_words(words, &found);
}

void secret_remember(const char *value)
{
    if (value && strlen(value) >= SHORTEST_REMEMBERED && !strstr(SECRET_HIDDEN, value) &&
        !strv_has(&remembered, value))
        strv_add(&remembered, value);
}

void secret_remember_words(char *const *words)
{
    AUTO_STRV struct strv found = {0};
    AUTO_STRV struct strv safe = hide_in_words(words, &found);
    for (size_t i = 0; i < found.count; i++)
        secret_remember(found.items[i]);
}

char *secret_hide(const char *text)
{
    char *safe = xstrdup(text);
    for (size_t i = 0; i < remembered.count; i++) {
        AUTO_FREE char *before = safe;
        struct text after = {0};
        const char *rest = before;
        for (const char *at; (at = strstr(rest, remembered.items[i]));) {
            size_t length = strlen(remembered.items[i]);
            bool inside = (at > before && isalnum((unsigned char)at[-1])) ||
                          isalnum((unsigned char)at[length]);
            text_printf(&after, "%.*s%s", (int)(at - rest), rest,
                        inside && length < SHORTEST_INSIDE_WORDS ? remembered.items[i]
                                                                 : SECRET_HIDDEN);
            rest = at + length;
        }
        text_printf(&after, "%s", rest);
        safe = text_take(&after);
    }
    return safe;
}

/* NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the depth of what it parses */
void secret_hide_in_json(json_t *value)
{
    const char *key;
    json_t *item;
    if (!remembered.count)
        return;
    if (json_is_string(value)) {
        AUTO_FREE char *safe = secret_hide(json_string_value(value));
        json_string_set(value, safe);
    }
    json_object_foreach (value, key, item)
        secret_hide_in_json(item);
    for (size_t i = 0; i < json_array_size(value); i++)
        secret_hide_in_json(json_array_get(value, i));
}
