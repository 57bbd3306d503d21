/* How a list of GPUs is written. launcher/gpus/list.h matches it with the GPUs that exist. */
#pragma once

#include "base/strv.h"

#define HEX_DIGITS "0123456789abcdefABCDEF"

struct strv gpu_list_split(const char *typed);
/* Takes "2", "0-3" or "cuda:1". */
bool gpu_item_is_range(const char *item, long *first, long *last);
bool gpu_item_is_uuid(const char *item);
/* Whether a word of the command line can only be a further piece of a list. */
bool gpu_list_continues(const char *word);
