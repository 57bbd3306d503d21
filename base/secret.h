/* Keeps tokens and passwords out of what we print and store. */
#pragma once

#include "base/json.h"

#define SECRET_HIDDEN "(secret)"

/* A copy of a command line, with "(secret)" in place of each value that is clearly a secret. */
struct strv secret_hide_in_words(char *const *words);
/* From now on, secret_hide hides this value (which may be NULL), or the secrets in this command
 * line. Call both before starting threads. */
void secret_remember(const char *value);
void secret_remember_words(char *const *words);
char *secret_hide(const char *text);
/* In place, in every string. */
void secret_hide_in_json(json_t *value);
