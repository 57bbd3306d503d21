/* The NCCL settings that apply to a process: its environment, then the user's nccl.conf, then the
 * administrator's. */
#pragma once

#include "base/text.h"

#define AUTO_NCCL_SETTINGS __attribute__((cleanup(nccl_settings_free)))

struct nccl_setting {
    char *name;
    char *value;
    char *source; /* of that value: "the environment", or a file's path */
    bool in_environment;
    struct strv files; /* all that set it, whether or not their value is used */
};

/* A line of a file that NCCL will not read as its writer meant. */
struct nccl_misread {
    char *problem, *fix;
    bool only_old; /* NCCL reads it correctly from 2.30 on */
};

struct nccl_settings {
    struct nccl_setting *items;
    size_t count;
    struct nccl_misread *misreads;
    size_t misread_count;
};

/* `read` returns a file's content, or NULL. */
struct nccl_settings nccl_settings_read(char *const *env, char *(*read)(const char *path));
/* Adds a file's settings as NCCL does: nothing is trimmed, and the first value of a name stays. */
void nccl_settings_parse(struct nccl_settings *settings, const char *content, const char *source);
const struct nccl_setting *nccl_settings_find(const struct nccl_settings *settings,
                                              const char *name);
/* The value, or "". */
const char *nccl_settings_get(const struct nccl_settings *settings, const char *name);
/* Whether it has this value, in capital or small letters. */
bool nccl_settings_has(const struct nccl_settings *settings, const char *name, const char *value);
/* Writes them over `env`. */
void nccl_settings_export(const struct nccl_settings *settings, struct strv *env);
void nccl_settings_free(struct nccl_settings *settings);

/* Whether NCCL, a plug-in or torch is known to read it. */
bool nccl_name_is_known(const char *name);
/* What to do about a setting that nothing reads. */
char *nccl_name_advice(const struct nccl_setting *setting);
