#include "launcher/config/completion.h"

#include "base/text.h"
#include "launcher/config/options.h"

#include <stdio.h>
#include <string.h>

static void print_zsh(const char *commands)
{
    puts("#compdef gpulaunch\n_arguments -S \\");
    for (const struct option_spec *spec = option_specs; spec < option_specs + OPTION_COUNT;
         spec++) {
        bool required = spec->value && !(spec->flags & OPTIONAL_VALUE);
        AUTO_FREE char *entry = xformat("--%s%s[%s]%s", spec->name, required ? "=" : "", spec->help,
                                        required ? ":value:_files" : "");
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

/* With no reply, bash goes on to file names. */
static void print_bash(const char *commands)
{
    puts("_gpulaunch() {\n    local options\n    case ${COMP_WORDS[1]-} in");
    for (int command = COMMAND_COUNT - 1; command >= 0; command--) {
        AUTO_FREE char *names = option_names((enum command)command, "--");
        printf("    %s) options='%s' ;;\n", command ? command_names[command] : "*", names);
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
        text_item(&commands, " ", "%s", command_names[command]);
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
