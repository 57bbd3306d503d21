#include "launcher/help.h"

#include "base/strv.h"
#include "launcher/options.h"

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 31, WIDTH = 100 };

static const char opening[] =
    "Start one training process for each GPU, after checking NCCL, and leave nothing behind.\n"
    "\n"
    "  gpulaunch --gpus 1,2,3 tools/train.py --launcher pytorch\n"
    "  gpulaunch --nproc-per-node 8 -m my.module --epochs 3\n"
    "  gpulaunch check\n"
    "\n"
    "Usage: gpulaunch [run] [OPTIONS] SCRIPT [ARGS...]\n";

static const char check_opening[] =
    "Say what is wrong with this node's NCCL set-up, and how to fix it. Exits 1 on a failure.\n"
    "\n"
    "  gpulaunch check\n"
    "  gpulaunch check --expect-gpus 8 --min-busbw 200 --junit check.xml\n"
    "\n"
    "Usage: gpulaunch check [OPTIONS]\n\n";

static const char closing[] =
    "\n"
    "A DURATION is 90, 0.5, 90s, 10m, 2h, 1h30m, 2d or HH:MM:SS. An option can also be set as\n"
    "GPULAUNCH_<NAME>, or as PET_<NAME> if torchrun has it; the command line wins.\n";

static void print_option(const struct option_spec *spec)
{
    int column = spec->letter ? printf("  -%c, --%s", spec->letter, spec->name)
                              : printf("  --%s", spec->name);
    if (spec->value)
        column += printf(spec->flags & OPTIONAL_VALUE ? "[=%s]" : " %s", spec->value);
    AUTO_STRV struct strv words = strv_split(spec->help, " ");
    for (size_t i = 0; i < words.count; i++) {
        if (i ? column + 1 + (int)strlen(words.items[i]) > WIDTH : column >= HELP_COLUMN) {
            putchar('\n');
            column = 0;
        }
        column +=
            printf("%*s%s", column < HELP_COLUMN ? HELP_COLUMN - column : 1, "", words.items[i]);
    }
    putchar('\n');
}

static void print_run_options(void)
{
    static const struct {
        const char *section;
        int id;
    } rows[] = {
#define SECTION(title) {title, -1},
#define OPTION(id, name, letter, value, flags, help) {NULL, OPT_##id},
#include "launcher/options.def"
    };
    printf("%s\nCommon options:\n", opening);
    for (int id = 0; id < OPTION_COUNT; id++)
        if (option_specs[id].flags & COMMON)
            print_option(&option_specs[id]);
    const char *section = NULL;
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        if (rows[i].section) {
            section = rows[i].section;
        } else if (!(option_specs[rows[i].id].flags & (COMMON | CHECK_ONLY))) {
            if (section)
                printf("\n%s:\n", section);
            section = NULL;
            print_option(&option_specs[rows[i].id]);
        }
    }
}

void help_print(enum command command)
{
    if (command == COMMAND_RUN) {
        print_run_options();
    } else {
        fputs(check_opening, stdout);
        for (int id = 0; id < OPTION_COUNT; id++)
            if (option_applies(&option_specs[id], command))
                print_option(&option_specs[id]);
    }
    fputs(closing, stdout);
}
