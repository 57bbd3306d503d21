#pragma once

#include "launcher/options.h"

/* Prints --help on standard output, from the option table. */
void help_print(enum command command);
