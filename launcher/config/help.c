#include "launcher/config/help.h"

#include "base/text.h"
#include "launcher/config/options.h"

enum { HELP_COLUMN = 24, WIDTH = 79 };

static int first_sentence(const struct option_spec *spec)
{
    const char *end = strstr(spec->help, ". ");
    return (int)(end ? (size_t)(end - spec->help) : strlen(spec->help) - 1);
}

static void print_option(const struct option_spec *spec, bool whole)
{
    int column = spec->letter ? printf("  -%c, --%s", spec->letter, spec->name)
                              : printf("  --%s", spec->name);
    if (spec->value)
        column += printf(spec->flags & OPTIONAL_VALUE ? "[=%s]" : " %s", spec->value);
    AUTO_FREE char *help =
        xstrndup(spec->help, whole ? strlen(spec->help) : (size_t)first_sentence(spec));
    AUTO_STRV struct strv words = strv_split(help, " ");
    for (size_t i = 0; i < words.count; i++) {
        if (i ? column + 1 + (int)strlen(words.items[i]) > WIDTH : column >= HELP_COLUMN - 1) {
            putchar('\n');
            column = 0;
        }
        column +=
            printf("%*s%s", column < HELP_COLUMN ? HELP_COLUMN - column : 1, "", words.items[i]);
    }
    putchar('\n');
}

static void print_commands(void)
{
    puts("\nCommands:");
    for (int id = 0; id < COMMAND_COUNT; id++)
        if (command_specs[id].summary)
            printf("  %-8s%s\n", command_specs[id].name, command_specs[id].summary);
}

/* COMMAND_COUNT means all commands. */
static void print_options(enum command command)
{
    bool long_list = command == COMMAND_COUNT || command_specs[command].uses_gpus;
    const char *section = NULL;
    for (int id = 0; id < OPTION_COUNT; id++) {
        section = option_sections[id] ? option_sections[id] : section;
        if (command != COMMAND_COUNT && !option_applies(&option_specs[id], command))
            continue;
        if (section && long_list)
            printf("\n%s:\n", section);
        section = NULL;
        print_option(&option_specs[id], true);
    }
    if (long_list)
        puts("\nA DURATION is 90, 0.5, 90s, 10m, 2h, 1h30m, 2d or HH:MM:SS. Most options can\n"
             "also be set as the variable GPULAUNCH_<NAME>, or PET_<NAME> if torchrun has it.");
}

void help_print_short(void)
{
    printf("%s\nOptions go before the script. Those of torchrun work too.\n",
           command_specs[COMMAND_RUN].usage);
    for (int id = 0; id < OPTION_COUNT; id++)
        if (option_specs[id].flags & COMMON)
            print_option(&option_specs[id], false);
    print_commands();
    puts("More: gpulaunch help COMMAND, gpulaunch --help-all, man gpulaunch");
}

void help_print_command(enum command command)
{
    printf("%s%s", command_specs[command].usage, command_specs[command].uses_gpus ? "" : "\n");
    if (command == COMMAND_RERUN)
        puts("gpulaunch help run lists the options.");
    else
        print_options(command);
}

void help_print_all(void)
{
    fputs(command_specs[COMMAND_RUN].usage, stdout);
    print_commands();
    print_options(COMMAND_COUNT);
}

static void print_zsh(const char *commands)
{
    puts("#compdef gpulaunch\n_arguments -S \\");
    for (int id = 0; id < OPTION_COUNT; id++) {
        const struct option_spec *spec = &option_specs[id];
        bool required = spec->value && !(spec->flags & OPTIONAL_VALUE);
        AUTO_FREE char *entry =
            xformat("--%s%s[%.*s]%s", spec->name, required ? "=" : "", first_sentence(spec),
                    spec->help, required ? ":value:_files" : "");
        AUTO_TEXT struct text quoted = {0};
        text_add_quoted(&quoted, entry);
        printf("  %s \\\n", quoted.data);
    }
    printf(
        "  '(-)1:command or script:{_alternative \"commands:command:(%s)\" files:script:_files}' "
        "\\\n  '*::arguments:_files'\n",
        commands);
}

static char *option_names(enum command command, const char *dashes)
{
    struct text names = {0};
    for (int id = 0; id < OPTION_COUNT; id++)
        if (command == COMMAND_COUNT || option_applies(&option_specs[id], command))
            text_item(&names, " ", "%s%s", dashes, option_specs[id].name);
    return text_take(&names);
}

/* If COMPREPLY stays empty, bash completes file names. */
static void print_bash(const char *commands)
{
    puts("_gpulaunch() {\n    local options\n    case ${COMP_WORDS[1]-} in");
    for (int command = 0; command <= COMMAND_COUNT; command++) {
        bool other = command == COMMAND_COUNT;
        AUTO_FREE char *names = option_names(other ? COMMAND_RUN : (enum command)command, "--");
        printf("    %s) options='%s' ;;\n", other ? "*" : command_specs[command].name, names);
    }
    printf("    esac\n"
           "    if [[ $2 == -* ]]; then\n"
           "        mapfile -t COMPREPLY < <(compgen -W \"$options\" -- \"$2\")\n"
           "    elif [[ ${COMP_CWORD-} == 1 ]]; then\n"
           "        compopt -o filenames 2>/dev/null\n"
           "        mapfile -t COMPREPLY < <(compgen -W '%s' -- \"$2\" && compgen -f -- \"$2\")\n"
           "    fi\n"
           "}\n"
           "complete -o default -F _gpulaunch gpulaunch\n",
           commands);
}

int completion_print(const char *shell, struct error *err)
{
    AUTO_TEXT struct text commands = {0};
    for (int command = 0; command < COMMAND_COUNT; command++)
        text_item(&commands, " ", "%s", command_specs[command].name);
    AUTO_FREE char *names = option_names(COMMAND_COUNT, "");
    if (strcmp(shell, "tcsh") == 0)
        printf("complete gpulaunch 'c/--/(%s)/' 'p@1@`echo %s; ls`@' 'p/*/f/'\n", names,
               commands.data);
    else if (strcmp(shell, "bash") == 0)
        print_bash(commands.data);
    else if (strcmp(shell, "zsh") == 0)
        print_zsh(commands.data);
    else
        return FAIL(err, EXIT_USAGE, "--print-completion '%s': give bash, zsh or tcsh", shell);
    return 0;
}
