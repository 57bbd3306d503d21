#pragma once

#include "launcher/config/options.h"

/* Prints --help on standard output, from the option table. */
void help_print(enum command command);
