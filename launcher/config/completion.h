#pragma once

#include "base/error.h"

/* Prints a completion script for bash, zsh or tcsh, from the option table. */
int completion_print(const char *shell, struct error *err);
