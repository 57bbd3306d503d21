/* The commands and the options. This module reads the command line and the environment into one
 * text for each option, and has the hints for mistyped words.
 *
 * The rules are those of torchrun's argparse, which getopt_long cannot express: both spellings of
 * a name are one option, and only torchrun's options may be abbreviated. */
#pragma once

#include "base/parse.h"

#define MAX_LOCAL_RANKS 4096

enum command {
#define COMMAND(id, ...) COMMAND_##id,
#include "launcher/config/commands.def"
    COMMAND_COUNT
};

#define ANY_COMMAND COMMAND_COUNT /* for option_applies */

enum option_id {
#define OPTION(id, ...) OPT_##id,
#include "launcher/config/options.def"
    OPTION_COUNT
};

enum option_flag {
/* The commands that take the option. run and rerun take every option without NOT_RUN. */
#define COMMAND(id, ...) id##_TOO = 1 << COMMAND_##id,
#include "launcher/config/commands.def"
    ALL_TOO = (1 << COMMAND_COUNT) - 1,
    NOT_RUN = 1 << 20,
    TORCHRUN = 1 << 21,       /* may be abbreviated; reads PET_<NAME>, not GPULAUNCH_<NAME> */
    NO_VARIABLE = 1 << 22,    /* reads neither variable */
    COMMON = 1 << 23,         /* on the first screen of --help */
    OPTIONAL_VALUE = 1 << 24, /* the value can only follow "=" */
    PLACES_NODES = 1 << 25,   /* if it is given, --scheduler auto does not use Slurm */
    FILE_NAME = 1 << 26,      /* a relative value starts from the current folder */
    SEARCHED_FILE = 1 << 27,  /* the same, but only if the value has a slash */
};

struct command_spec {
    const char *name;
    const char *summary; /* for --help; NULL to leave it out */
    const char *usage;   /* the start of `help COMMAND` */
    bool launches;
    bool uses_gpus; /* it checks them, and its options end at its first argument */
    bool has_nodes;
    bool takes_one_job;
};

struct option_spec {
    const char *name;
    char letter;
    const char *value;
    unsigned flags;
    const char *help;
};

/* Both end in a row without a name. */
extern const struct command_spec command_specs[];
extern const struct option_spec option_specs[];
/* The title of the section that begins with an option, or NULL. */
extern const char *const option_sections[];

/* Returns the command of this name, or -1. */
int command_find(const char *word);
/* The same, but it also accepts misspellings and the names that other tools use. */
int command_guess(const char *word);
/* Returns advice if the word looks like a mistyped command or option, and otherwise NULL. `value`
 * is the option's value, or NULL. */
char *hint_for(const char *word, const char *value);

/* Returns the option that a word such as "--wait=1h" names in full, or -1. */
int option_find(const char *word);
/* Adds "--gpus=0,1", or a switch. */
void option_add_word(struct strv *words, enum option_id id, const char *value);
bool option_applies(const struct option_spec *spec, enum command command);
bool option_needs_value(const struct option_spec *spec);
/* Returns the option of a launch that this NAME=VALUE sets, or -1. */
int option_of_variable(const char *entry);
/* The entries of `env` that set such options, also for a torchrun under exec. GPULAUNCH_GPUS is
 * left out: like CUDA_VISIBLE_DEVICES, it says which GPUs are the user's at present. */
struct strv option_variables(char *const *env);

#define AUTO_OPTIONS __attribute__((cleanup(options_free)))

struct options {
    enum command command;
    char *values[OPTION_COUNT];         /* NULL if not given; "" for a switch that is on */
    struct label sources[OPTION_COUNT]; /* "--gpus" or "GPULAUNCH_GPUS", for messages */
    struct strv operands;               /* the script and its arguments; a job; pids */
    struct strv env;                    /* each value of --env */
    size_t before_dashes;               /* how many of them came before a "--" */
};

/* `args` holds what follows the command's name, and ends in NULL. */
int options_parse(struct options *options, enum command command, char *const *args,
                  char *const *env, struct error *err);
void options_free(struct options *options);

#define BLANK_AFTER_BACKSLASH                                                                      \
    "the last argument ends with a space; a space after the backslash at the end of a line ends "  \
    "the command there, so remove that space"
/* Whether the shell may have made the end of this word from a backslash and a space. */
bool ends_in_blank(const char *word);
