/* The commands, and which options each takes. launcher/cmd/main.c has their functions. */
#pragma once

#include <stdbool.h>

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
    HELP_TOO = 1 << 12,
    SHOW_TOO = 1 << 13,
    WAIT_TOO = 1 << 14,
    ALL_TOO = CHECK_TOO | EXEC_TOO | PS_TOO | LOGS_TOO | STACKS_TOO | STOP_TOO | CLEAN_TOO |
              HELP_TOO | SHOW_TOO | WAIT_TOO,
    PLACES_NODES = 1 << 15, /* with it, --scheduler auto does not use Slurm */
};

enum command {
    COMMAND_RUN,
    COMMAND_CHECK,
    COMMAND_EXEC,
    COMMAND_PS,
    COMMAND_SHOW,
    COMMAND_LOGS,
    COMMAND_STACKS,
    COMMAND_STOP,
    COMMAND_WAIT,
    COMMAND_RERUN,
    COMMAND_CLEAN,
    COMMAND_HELP,
    COMMAND_COUNT
};

struct command_spec {
    const char *name;
    unsigned flag;       /* of the options that it takes; 0 for all but NOT_RUN */
    const char *summary; /* for --help; NULL to leave it out */
    const char *usage;   /* the start of `help COMMAND` */
    const char *aliases; /* other names that people try; they only get a hint */
    bool launches;
    bool uses_gpus; /* it checks them, and its options end at its first argument */
    bool has_nodes;
    bool script_wins; /* a script with this name is run instead, as in older releases */
};

extern const struct command_spec command_specs[COMMAND_COUNT];
/* The command of this name; or with `guess`, the one that is probably meant. -1 for none. */
int command_find(const char *word, bool guess);
