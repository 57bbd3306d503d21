#include "health/nccl_settings.h"

#include "base/file.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static void add_entry(struct nccl_settings *settings, const char *entry, const char *source)
{
    const char *equals = strchr(entry, '=');
    if (!equals)
        return;
    AUTO_FREE char *name = xstrndup(entry, (size_t)(equals - entry));
    if (!nccl_settings_find(settings, name))
        *APPEND(settings->items, settings->count) =
            (struct nccl_setting){xstrdup(name), xstrdup(equals + 1), xstrdup(source)};
}

void nccl_settings_parse(struct nccl_settings *settings, const char *content, const char *source)
{
    AUTO_STRV struct strv lines = strv_split(content, "\r\n");
    for (size_t i = 0; i < lines.count; i++)
        if (lines.items[i][0] != '#')
            add_entry(settings, lines.items[i], source);
}

static void add_file(struct nccl_settings *settings, const char *path)
{
    AUTO_FREE char *content = file_read("%s", path);
    if (content)
        nccl_settings_parse(settings, content, path);
}

struct nccl_settings nccl_settings_read(char *const *env)
{
    struct nccl_settings settings = {0};
    for (char *const *entry = env; *entry; entry++)
        if (starts_with(*entry, "NCCL_"))
            add_entry(&settings, *entry, "the environment");
    /* NCCL takes the home folder from HOME since 2.30; before, it asked the password database. */
    const char *chosen = env_get(env, "NCCL_CONF_FILE");
    const char *home = env_get(env, "HOME");
    AUTO_FREE char *own = home ? xformat("%s/.nccl.conf", home) : NULL;
    if (chosen && *chosen)
        add_file(&settings, chosen);
    else if (own)
        add_file(&settings, own);
    add_file(&settings, "/etc/nccl.conf");
    return settings;
}

const struct nccl_setting *nccl_settings_find(const struct nccl_settings *settings,
                                              const char *name)
{
    for (size_t i = 0; i < settings->count; i++)
        if (strcmp(settings->items[i].name, name) == 0)
            return &settings->items[i];
    return NULL;
}

void nccl_settings_free(struct nccl_settings *settings)
{
    for (size_t i = 0; i < settings->count; i++) {
        free(settings->items[i].name);
        free(settings->items[i].value);
        free(settings->items[i].source);
    }
    free(settings->items);
    *settings = (struct nccl_settings){0};
}
