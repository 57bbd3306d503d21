/* Reads the command line and the environment into one text for each option.
 *
 * The rules are those of torchrun's argparse, which getopt_long cannot express: both spellings of
 * a name are one option, and only torchrun's options may be abbreviated. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

enum option_id {
#define SECTION(title)
#define OPTION(id, name, letter, value, flags, help) OPT_##id,
#include "launcher/options.def"
    OPTION_COUNT
};

enum option_flag {
    TORCHRUN = 1 << 0,       /* may be abbreviated; reads PET_<NAME>, not GPULAUNCH_<NAME> */
    NO_VARIABLE = 1 << 1,    /* reads neither */
    COMMON = 1 << 2,         /* on the first screen of --help */
    OPTIONAL_VALUE = 1 << 3, /* which can only follow "=" */
    CHECK_TOO = 1 << 4,
    CHECK_ONLY = 1 << 5,
};

enum command { COMMAND_RUN, COMMAND_CHECK };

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
    char *const *operands;       /* the script and its arguments */
};

/* `args` holds what follows the command's name, and ends in NULL. */
int options_parse(struct options *options, enum command command, char *const *args,
                  char *const *env, struct error *err);
void options_free(struct options *options);
