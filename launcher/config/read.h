/* Turns the options into a validated struct config. The only file that it reads is the secret's. */
#pragma once

#include "launcher/config/config.h"
#include "launcher/config/options.h"

#define AUTO_CONFIG __attribute__((cleanup(config_free)))

int config_read(struct config *config, const struct options *options, const char *invoked_as,
                char *const *env, struct error *err);
void config_free(struct config *config);
