#include "launcher/config/help.h"

#include "base/strv.h"
#include "launcher/config/options.h"

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 31, WIDTH = 100 };

#define JOB_HELP "JOB is an id, the start of one, or a --name. With one job it may be left out.\n\n"

static const char *const openings[COMMAND_COUNT] = {
    [COMMAND_RUN] =
        "Start one training process for each GPU, after checking NCCL, and leave nothing behind.\n"
        "\n"
        "  gpulaunch --gpus 1,2,3 tools/train.py --launcher pytorch\n"
        "  gpulaunch --nproc-per-node 8 -m my.module --epochs 3\n"
        "  gpulaunch --gpus auto:2 --wait --detach train.py\n"
        "  gpulaunch check\n"
        "\n"
        "Usage: gpulaunch [run] [OPTIONS] SCRIPT [ARGS...]\n"
        "       gpulaunch check | exec | ps | logs | stacks | stop | clean [--help]\n",
    [COMMAND_CHECK] =
        "Say what is wrong with this node's NCCL set-up, and how to fix it. Exits 1 on a failure.\n"
        "\n"
        "  gpulaunch check\n"
        "  gpulaunch check --expect-gpus 8 --min-busbw 200 --junit check.xml\n"
        "\n"
        "Usage: gpulaunch check [OPTIONS]\n",
    [COMMAND_EXEC] =
        "Run a command that starts its own ranks, or has none, on checked GPUs, and leave nothing\n"
        "behind. It is started once, with no rank variables. --python and --no-python say only\n"
        "whose NCCL is checked.\n"
        "\n"
        "  gpulaunch exec --gpus 1,2 bash tools/dist_train.sh cfg.py 2\n"
        "  gpulaunch exec --gpus auto:4 --wait --detach accelerate launch train.py\n"
        "\n"
        "Usage: gpulaunch exec [OPTIONS] COMMAND [ARGS...]\n",
    [COMMAND_PS] = "Show who is using each GPU, and your running and recent jobs.\n"
                   "\n"
                   "Usage: gpulaunch ps [OPTIONS]\n",
    [COMMAND_LOGS] = "Print a job's output.\n" JOB_HELP "Usage: gpulaunch logs [-f] [JOB]\n",
    [COMMAND_STACKS] = "Show where each rank of a job is now. The job goes on.\n" JOB_HELP
                       "Usage: gpulaunch stacks [JOB]\n",
    [COMMAND_STOP] = "End a job as SIGTERM does, and return when nothing of it is left.\n" JOB_HELP
                     "Usage: gpulaunch stop [JOB...]\n",
    [COMMAND_CLEAN] =
        "Find what dead jobs left on the GPUs, show the evidence, and kill it after a yes.\n"
        "Orphaned ranks that are still working are killed only if their pids are given.\n"
        "\n"
        "  gpulaunch clean\n"
        "  gpulaunch clean --gpus 0,1 --yes\n"
        "\n"
        "Usage: gpulaunch clean [OPTIONS] [PID...]\n",
};

static const char closing[] =
    "\n"
    "A DURATION is 90, 0.5, 90s, 10m, 2h, 1h30m, 2d or HH:MM:SS. An option can also be set as\n"
    "GPULAUNCH_<NAME>, or as PET_<NAME> if torchrun has it; the command line wins.\n";

static const char *meaning(const struct option_spec *spec, enum command command)
{
    if (spec == &option_specs[OPT_GPUS] && command == COMMAND_CLEAN)
        return "look only at these GPUs: 1,2,3, 0-3 or UUIDs";
    if (spec == &option_specs[OPT_GPUS] && command == COMMAND_EXEC)
        return "nvidia-smi's GPUs: 1,2,3, 0-3, UUIDs, all or auto:N";
    if (spec == &option_specs[OPT_NO_PYTHON] && command == COMMAND_EXEC)
        return "check the loader's NCCL, and not that of Python's torch";
    if (spec == &option_specs[OPT_CHECK_TIMEOUT] && command >= COMMAND_PS)
        return "how long to wait for the driver (default 30s)";
    return spec->help;
}

static void print_option(const struct option_spec *spec, enum command command)
{
    int column = spec->letter ? printf("  -%c, --%s", spec->letter, spec->name)
                              : printf("  --%s", spec->name);
    if (spec->value)
        column += printf(spec->flags & OPTIONAL_VALUE ? "[=%s]" : " %s", spec->value);
    AUTO_STRV struct strv words = strv_split(meaning(spec, command), " ");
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
#include "launcher/config/options.def"
    };
    printf("%s\nCommon options:\n", openings[COMMAND_RUN]);
    for (int id = 0; id < OPTION_COUNT; id++)
        if (option_specs[id].flags & COMMON)
            print_option(&option_specs[id], COMMAND_RUN);
    const char *section = NULL;
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        if (rows[i].section) {
            section = rows[i].section;
        } else if (!(option_specs[rows[i].id].flags & (COMMON | NOT_RUN))) {
            if (section)
                printf("\n%s:\n", section);
            section = NULL;
            print_option(&option_specs[rows[i].id], COMMAND_RUN);
        }
    }
}

void help_print(enum command command)
{
    if (command == COMMAND_RUN) {
        print_run_options();
    } else {
        puts(openings[command]);
        for (int id = 0; id < OPTION_COUNT; id++)
            if (option_applies(&option_specs[id], command))
                print_option(&option_specs[id], command);
    }
    if (command < COMMAND_PS)
        fputs(closing, stdout);
}
