/* Reads the command line and the environment into one text for each option.
 *
 * The rules are those of torchrun's argparse, which getopt_long cannot express: both spellings of
 * a name are one option, and only torchrun's options may be abbreviated. */
#pragma once

#include "base/error.h"
#include "base/strv.h"

#include <stdbool.h>

enum option_id {
#define SECTION(title)
#define OPTION(id, name, letter, value, flags, help) OPT_##id,
#include "launcher/config/options.def"
    OPTION_COUNT
};

enum option_flag {
    TORCHRUN = 1 << 0,       /* may be abbreviated; reads PET_<NAME>, not GPULAUNCH_<NAME> */
    NO_VARIABLE = 1 << 1,    /* reads neither */
    COMMON = 1 << 2,         /* on the first screen of --help */
    OPTIONAL_VALUE = 1 << 3, /* which can only follow "=" */
    NOT_RUN = 1 << 4,        /* a launch takes every other option */
    CHECK_TOO = 1 << 5,
    EXEC_TOO = 1 << 6,
    PS_TOO = 1 << 7,
    LOGS_TOO = 1 << 8,
    STACKS_TOO = 1 << 9,
    STOP_TOO = 1 << 10,
    CLEAN_TOO = 1 << 11,
    ALL_TOO = CHECK_TOO | EXEC_TOO | PS_TOO | LOGS_TOO | STACKS_TOO | STOP_TOO | CLEAN_TOO,
};

/* In the order of the flags above. From COMMAND_PS on they start no job, and their options may
 * also follow their operands. */
enum command {
    COMMAND_RUN,
    COMMAND_CHECK,
    COMMAND_EXEC,
    COMMAND_PS,
    COMMAND_LOGS,
    COMMAND_STACKS,
    COMMAND_STOP,
    COMMAND_CLEAN,
    COMMAND_COUNT
};

extern const char *const command_names[COMMAND_COUNT];

struct option_spec {
    const char *name;
    char letter;
    const char *value;
    unsigned flags;
    const char *help;
};

extern const struct option_spec option_specs[OPTION_COUNT];

bool option_applies(const struct option_spec *spec, enum command command);

#define AUTO_OPTIONS __attribute__((cleanup(options_free)))

struct options {
    enum command command;
    char *values[OPTION_COUNT];  /* NULL if not given; "" for a switch that is on */
    char *sources[OPTION_COUNT]; /* "--gpus" or "GPULAUNCH_GPUS", for messages */
    struct strv operands;        /* the script and its arguments; a job; pids */
};

/* `args` holds what follows the command's name, and ends in NULL. */
int options_parse(struct options *options, enum command command, char *const *args,
                  char *const *env, struct error *err);
void options_free(struct options *options);
