/* The screen of `gpulaunch show`. */
#pragma once

#include "launcher/console/terminal.h"
#include "launcher/records/record.h"

/* It leaves a line of the screen for the next prompt. Its lists are cut to fit. */
char *show_screen(const struct record *record, struct screen screen);
