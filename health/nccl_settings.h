/* The NCCL settings in force for a process: its environment, then the user's nccl.conf, then the
 * administrator's. */
#pragma once

#include "base/strv.h"

#define AUTO_NCCL_SETTINGS __attribute__((cleanup(nccl_settings_free)))

struct nccl_setting {
    char *name;
    char *value;
    char *source; /* "the environment", or a file's path */
};

struct nccl_settings {
    struct nccl_setting *items;
    size_t count;
};

struct nccl_settings nccl_settings_read(char *const *env);
/* Adds a file's settings as NCCL does: nothing is trimmed, and the first value of a name stays. */
void nccl_settings_parse(struct nccl_settings *settings, const char *content, const char *source);
const struct nccl_setting *nccl_settings_find(const struct nccl_settings *settings,
                                              const char *name);
void nccl_settings_free(struct nccl_settings *settings);

/* Ends in NULL. */
extern const char *const nccl_names[];
bool nccl_name_is_known(const char *name);
