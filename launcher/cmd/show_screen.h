/* The screen of `gpulaunch show`, made from the object of --json, so that the two agree. It fits 24
 * lines with the next prompt, and is plain ASCII: block characters are twice as wide in many East
 * Asian terminals. */
#pragma once

#include "base/json.h"

/* `now` is the Unix time. */
char *show_screen(const json_t *job, size_t width, double now);
