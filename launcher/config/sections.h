/* The parts of config_read that have a file each. */
#pragma once

#include "launcher/config/config.h"
#include "launcher/config/option_values.h"

void config_read_meeting(struct config *config, struct reader *reader);
/* --rdzv-conf and the secret. On one node only their form is checked. */
void config_read_settings(struct rdzv_settings *rdzv, struct reader *reader);
void config_read_secret(struct rdzv_settings *rdzv, struct reader *reader);
void config_read_sharing(struct config *config, struct reader *reader);
void config_read_output(struct output_config *output, struct reader *reader);
