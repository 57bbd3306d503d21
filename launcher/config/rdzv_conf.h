/* --rdzv-conf and the secret. On one node only their form matters. */
#pragma once

#include "launcher/config/option_values.h"
#include "rendezvous/settings.h"

#define SECRET_VARIABLE "GPULAUNCH_SECRET"

void config_read_settings(struct rdzv_settings *rdzv, struct reader *reader);
void config_read_secret(struct rdzv_settings *rdzv, struct reader *reader);
