/* What is printed from the tables of commands and options, on standard output. */
#pragma once

#include "base/common.h"
#include "launcher/config/commands.h"

/* The one screen of --help. */
void help_print_short(void);
/* With all of its options. */
void help_print_command(enum command command);
void help_print_all(void);
/* A completion script for bash, zsh or tcsh. */
int completion_print(const char *shell, struct error *err);
