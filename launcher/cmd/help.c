/* The help and the completion scripts, which are printed from the tables of commands and options.
 */
#include "launcher/cmd/commands.h"
#include "launcher/console/table.h"

enum { HELP_COLUMN = 24, WIDTH = 79 };

/* Without its full stop. */
static char *first_sentence(const char *help)
{
    const char *end = text_or(strstr(help, ". "), help + strlen(help) - 1);
    return xstrndup(help, (size_t)(end - help));
}

static void print_option(const struct option_spec *spec, const char *help)
{
    AUTO_TEXT struct text name = {0};
    text_printf(&name, spec->letter ? "  -%c, " : "  ", spec->letter);
    text_printf(&name, "--%s", spec->name);
    if (spec->value)
        text_printf(&name, spec->flags & OPTIONAL_VALUE ? "[=%s]" : " %s", spec->value);
    if (name.length >= HELP_COLUMN - 1) {
        puts(name.data);
        text_free(&name);
    }
    AUTO_TEXT struct text lines = {0};
    lines_add(&lines, make_label("%-*s", HELP_COLUMN, text_get(&name)).text, WIDTH, SIZE_MAX, "%s",
              help);
    fputs(lines.data, stdout);
}

/* Leaves out the sentences for other commands, such as "With stop, ...". */
static char *help_for(const char *help, enum command command)
{
    struct text kept = {0};
    while (*help) {
        AUTO_FREE char *sentence = first_sentence(help);
        AUTO_STRV struct strv words = strv_split(sentence, " ,");
        bool names_commands = same_text(*words.items, "With") && command_find(words.items[1]) >= 0;
        if (command == ANY_COMMAND || !names_commands ||
            strv_has(&words, command_specs[command].name))
            text_item(&kept, " ", "%s.", sentence);
        help += strlen(sentence);
        help += strspn(help, ". ");
    }
    return text_take(&kept);
}

static void print_commands(void)
{
    puts("\nCommands:");
    FOR_ARRAY (spec, command_specs, COMMAND_COUNT)
        if (spec->summary)
            printf("  %-8s%s\n", spec->name, spec->summary);
}

static void print_options(enum command command)
{
    bool long_list = command == ANY_COMMAND || command_specs[command].uses_gpus;
    const char *section = NULL;
    FOR_ARRAY (spec, option_specs, OPTION_COUNT) {
        section = text_or(option_sections[spec - option_specs], section);
        bool is_of_run = command == COMMAND_RERUN && !(spec->flags & RERUN_TOO);
        if (is_of_run || !option_applies(spec, command))
            continue;
        if (section && long_list)
            printf("\n%s:\n", section);
        section = NULL;
        AUTO_FREE char *help = help_for(spec->help, command);
        print_option(spec, text_or(help, spec->help));
    }
    if (long_list)
        puts("\nA DURATION is 90, 0.5, 90s, 10m, 2h, 1h30m, 2d or HH:MM:SS. Most options can\n"
             "also be set as the variable GPULAUNCH_<NAME>, or PET_<NAME> if torchrun has it.");
}

/* It fits on one screen. */
static void print_short_help(void)
{
    printf("%s\nOptions go before the script. Those of torchrun work too.\n",
           command_specs[COMMAND_RUN].usage);
    FOR_ARRAY (spec, option_specs, OPTION_COUNT) {
        AUTO_FREE char *sentence = first_sentence(spec->help);
        if (spec->flags & COMMON)
            print_option(spec, sentence);
    }
    print_commands();
    puts("More: gpulaunch help COMMAND, gpulaunch --help-all, man gpulaunch");
}

static void print_command_help(enum command command)
{
    fputs(command_specs[command].usage, stdout);
    if (!command_specs[command].uses_gpus)
        puts("");
    print_options(command);
    if (command == COMMAND_RERUN)
        puts("gpulaunch help run lists the other options.");
}

static void print_zsh(const char *commands)
{
    puts("#compdef gpulaunch\n_arguments -S \\");
    FOR_ARRAY (spec, option_specs, OPTION_COUNT) {
        AUTO_FREE char *sentence = first_sentence(spec->help);
        AUTO_FREE char *entry = xformat(
            option_needs_value(spec) ? "--%s=[%s]:value:_files" : "--%s[%s]", spec->name, sentence);
        AUTO_FREE char *quoted = strv_command(&(struct strv){&entry, 1});
        printf("  %s \\\n", quoted);
    }
    printf(
        "  '(-)1:command or script:{_alternative \"commands:command:(%s)\" files:script:_files}' "
        "\\\n  '*::arguments:_files'\n",
        commands);
}

static char *option_names(enum command command, const char *dashes)
{
    struct text names = {0};
    FOR_ARRAY (spec, option_specs, OPTION_COUNT)
        if (option_applies(spec, command))
            text_item(&names, " ", "%s%s", dashes, spec->name);
    return text_take(&names);
}

/* If COMPREPLY stays empty, bash completes file names. */
static void print_bash(const char *commands)
{
    puts("_gpulaunch() {\n    local options\n    case ${COMP_WORDS[1]-} in");
    for (enum command command = 0; command < COMMAND_COUNT; command++) {
        AUTO_FREE char *names = option_names(command, "--");
        printf("    %s) options='%s' ;;\n", command_specs[command].name, names);
    }
    AUTO_FREE char *usual = option_names(COMMAND_RUN, "--");
    printf("    *) options='%s' ;;\n"
           "    esac\n"
           "    if [[ $2 == -* ]]; then\n"
           "        mapfile -t COMPREPLY < <(compgen -W \"$options\" -- \"$2\")\n"
           "    elif [[ ${COMP_CWORD-} == 1 ]]; then\n"
           "        compopt -o filenames 2>/dev/null\n"
           "        mapfile -t COMPREPLY < <(compgen -W '%s' -- \"$2\" && compgen -f -- \"$2\")\n"
           "    fi\n"
           "}\n"
           "complete -o default -F _gpulaunch gpulaunch\n",
           usual, commands);
}

static int print_completion(const char *shell, struct error *err)
{
    AUTO_TEXT struct text commands = {0};
    FOR_ARRAY (spec, command_specs, COMMAND_COUNT)
        text_item(&commands, " ", "%s", spec->name);
    AUTO_FREE char *names = option_names(ANY_COMMAND, "");
    if (same_text(shell, "tcsh"))
        printf("complete gpulaunch 'c/--/(%s)/' 'p@1@`echo %s; ls`@' 'p/*/f/'\n", names,
               commands.data);
    else if (same_text(shell, "bash"))
        print_bash(commands.data);
    else if (same_text(shell, "zsh"))
        print_zsh(commands.data);
    else
        return FAIL(err, EXIT_USAGE, "--print-completion '%s': give bash, zsh or tcsh", shell);
    return 1;
}

int help_print_requested(const struct options *options, struct error *err)
{
    char *const *given = options->values;
    if (given[OPT_HELP_ALL]) {
        fputs(command_specs[COMMAND_RUN].usage, stdout);
        print_commands();
        print_options(ANY_COMMAND);
    } else if (given[OPT_HELP] && options->command == COMMAND_RUN) {
        print_short_help();
    } else if (given[OPT_HELP]) {
        print_command_help(options->command);
    } else if (given[OPT_VERSION]) {
        puts("gpulaunch " GPULAUNCH_VERSION);
    } else if (given[OPT_PRINT_COMPLETION]) {
        return print_completion(given[OPT_PRINT_COMPLETION], err);
    } else {
        return 0;
    }
    return 1;
}

int command_help(const struct config *config, struct error *err)
{
    const char *word = config->command.items[0];
    if (!word) {
        print_short_help();
        return 0;
    }
    int command = command_guess(word);
    if (command < 0)
        return FAIL(err, EXIT_USAGE,
                    "there is no command '%s'; gpulaunch --help lists the commands, and gpulaunch "
                    "--help-all the options",
                    word);
    print_command_help((enum command)command);
    return 0;
}
