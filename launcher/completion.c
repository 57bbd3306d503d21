#include "launcher/completion.h"

#include "base/text.h"
#include "launcher/options.h"

#include <stdio.h>
#include <string.h>

static void print_zsh(void)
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
    puts("  '(-)*::script and its arguments:_files'");
}

int completion_print(const char *shell, struct error *err)
{
    bool tcsh = strcmp(shell, "tcsh") == 0;
    AUTO_TEXT struct text names = {0};
    for (int id = 0; id < OPTION_COUNT; id++)
        text_item(&names, " ", "%s%s", tcsh ? "" : "--", option_specs[id].name);
    if (tcsh)
        printf("complete gpulaunch 'c/--/(%s)/' 'p/*/f/'\n", names.data);
    else if (strcmp(shell, "bash") == 0)
        printf("_gpulaunch() { [[ $2 != -* ]] || mapfile -t COMPREPLY < <(compgen -W '%s' -- "
               "\"$2\"); }\ncomplete -o default -F _gpulaunch gpulaunch\n",
               names.data);
    else if (strcmp(shell, "zsh") == 0)
        print_zsh();
    else
        return FAIL(err, EXIT_USAGE, "--print-completion '%s': give bash, zsh or tcsh", shell);
    return 0;
}
