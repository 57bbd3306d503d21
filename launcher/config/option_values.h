/* Turns an option's text into a typed value. Each function leaves `value` unchanged if the option
 * was not given. After one fails the others do nothing, so callers need to check only once. */
#pragma once

#include "launcher/config/config.h"
#include "launcher/config/options.h"

struct reader {
    const struct options *options;
    char *const *env;
    struct strv *strings; /* owns the texts that are handed out */
    struct error *err;
    bool failed;
};

bool value_given(const struct reader *reader, enum option_id id);
/* Fails with "--option 'value': " and the reason. */
void value_reject(struct reader *reader, enum option_id id, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* Frees `text`, and gives a copy that lives as long as the configuration. */
const char *value_keep(struct reader *reader, char *text);

void value_int(struct reader *reader, enum option_id id, int min, int max, int *value);
void value_duration(struct reader *reader, enum option_id id, double *value);
/* A cleaned word; an empty one counts as not given. */
void value_word(struct reader *reader, enum option_id id, const char **value);
/* The position in `choices`, which ends in NULL. Case does not matter. */
void value_choice(struct reader *reader, enum option_id id, const char *const *choices, int *value);
/* As typed, without the carriage return that a Windows script leaves. */
void value_text(struct reader *reader, enum option_id id, const char **value);
/* With a leading ~/ expanded, which shells do not do after "--option=". */
void value_path(struct reader *reader, enum option_id id, const char **value);

/* The parts of config_read that have a file each. */
void config_read_meeting(struct config *config, struct reader *reader);
/* --rdzv-conf and the secret. On one node only their form is checked. */
void config_read_settings(struct rdzv_settings *rdzv, struct reader *reader);
void config_read_secret(struct rdzv_settings *rdzv, struct reader *reader);
void config_read_sharing(struct config *config, struct reader *reader);
void config_read_output(struct output_config *output, struct reader *reader);
