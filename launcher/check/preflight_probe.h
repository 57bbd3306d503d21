/* The all-reduce of the check before the start, with what is tried when it does not pass. */
#pragma once

#include "launcher/check/local_check.h"

/* Where a setting is known to fix a failure and was not applied, adds that to its text. */
struct probe_result preflight_probe(struct local_check *check, struct strv *fixes);
