/* Keeps tokens and passwords out of what we print and store. */
#pragma once

#include "base/json.h"

/* A copy of a command line with "(secret)" for each value that is plainly one. */
struct strv secret_hide_in_words(char *const *words);
/* From now on this value, or those that this command line has, are hidden in any text. Call both
 * before there are threads. The first takes NULL. */
void secret_remember(const char *value);
void secret_remember_words(char *const *words);
char *secret_hide(const char *text);
/* In place, in every string. */
void secret_hide_in_json(json_t *value);
