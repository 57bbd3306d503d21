/* Copies the man page's source from standard input, and fills in @VERSION@ and @OPTIONS@. */
#include <stdio.h>
#include <string.h>

static void print_escaped(const char *text)
{
    for (; *text; text++) {
        if (*text == '-')
            fputs("\\-", stdout);
        else if (*text == '\\')
            fputs("\\e", stdout);
        else
            putchar(*text);
    }
}

static void print_section(const char *title)
{
    fputs(".SS ", stdout);
    print_escaped(title);
    putchar('\n');
}

static void print_option(const char *name, char letter, const char *value, const char *flags,
                         const char *help)
{
    puts(".TP");
    if (letter)
        printf("\\fB\\-%c\\fR, ", letter);
    fputs("\\fB\\-\\-", stdout);
    print_escaped(name);
    fputs("\\fR", stdout);
    if (value) {
        const char *optional = strstr(flags, "OPTIONAL_VALUE");
        fputs(optional ? "[=\\fI" : " \\fI", stdout);
        print_escaped(value);
        fputs(optional ? "\\fR]" : "\\fR", stdout);
    }
    fputs("\n\\&", stdout); /* or a leading dot or quote would begin a request */
    print_escaped(help);
    putchar('\n');
}

static void print_options(void)
{
#define SECTION(title) print_section(title);
#define OPTION(id, name, letter, value, flags, help)                                               \
    print_option(name, letter, value, #flags, help);
#include "launcher/config/options.def"
}

int main(void)
{
    for (char line[4096]; fgets(line, sizeof line, stdin);) {
        const char *version = strstr(line, "@VERSION@");
        if (strcmp(line, "@OPTIONS@\n") == 0)
            print_options();
        else if (version)
            printf("%.*s%s%s", (int)(version - line), line, GPULAUNCH_VERSION,
                   version + strlen("@VERSION@"));
        else
            fputs(line, stdout);
    }
    return ferror(stdin) || fflush(stdout) != 0;
}
