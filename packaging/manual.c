/* Copies a page from standard input, and fills in the options of launcher/config/options.def.
 *
 *     manual man         for @OPTIONS@, and @VERSION@, in the man page's source
 *     manual markdown    between the two marks in docs/reference.md */
#include "base/text.h"
#include "launcher/config/options.h"

#define BEGIN_MARK "<!-- Made from launcher/config/options.def by .ci/lint --fix. -->\n"
#define END_MARK "<!-- End of the options. -->\n"

static void print_roff(const char *text)
{
    for (; *text; text++) {
        if (*text == '-' || *text == '\\')
            fputs(*text == '-' ? "\\-" : "\\e", stdout);
        else
            putchar(*text);
    }
}

static void print_man_option(const struct option_spec *spec)
{
    puts(".TP");
    if (spec->letter)
        printf("\\fB\\-%c\\fR, ", spec->letter);
    fputs("\\fB\\-\\-", stdout);
    print_roff(spec->name);
    fputs("\\fR", stdout);
    if (spec->value) {
        fputs(spec->flags & OPTIONAL_VALUE ? "[=\\fI" : " \\fI", stdout);
        print_roff(spec->value);
        fputs(spec->flags & OPTIONAL_VALUE ? "\\fR]" : "\\fR", stdout);
    }
    fputs("\n\\&", stdout); /* or a leading dot or quote would begin a request */
    print_roff(spec->help);
    putchar('\n');
}

static void print_cell(const char *text)
{
    for (; *text; text++)
        printf("%s%c", *text == '|' ? "\\" : "", *text);
}

/* Options, variables and file names are set as code. */
static void print_help(const char *help)
{
    AUTO_STRV struct strv words = strv_split(help, " ");
    for (size_t i = 0; i < words.count; i++) {
        const char *word = words.items[i];
        int length = (int)strlen(word) - (strchr(".,:", word[strlen(word) - 1]) != NULL);
        const char *mark = *word == '-' || strpbrk(word, "_$") ? "`" : "";
        printf(" %s%.*s%s%s", mark, length, word, mark, word + length);
    }
}

static void print_markdown_option(const struct option_spec *spec)
{
    printf("| `--%s", spec->name);
    if (spec->value) {
        fputs(spec->flags & OPTIONAL_VALUE ? "[=" : " ", stdout);
        print_cell(spec->value);
        fputs(spec->flags & OPTIONAL_VALUE ? "]" : "", stdout);
    }
    printf(spec->letter ? "`, `-%c`" : "`", spec->letter);
    AUTO_TEXT struct text commands = {0};
    for (int id = 0; id < COMMAND_COUNT; id++) {
        bool is_implied = id == COMMAND_RERUN && option_applies(spec, COMMAND_RUN);
        if (option_applies(spec, (enum command)id) && !is_implied)
            text_item(&commands, ", ", "%s", command_specs[id].name);
    }
    printf("%s%s | %s |", spec->flags & TORCHRUN ? " (T)" : "",
           spec->flags & NO_VARIABLE ? " (N)" : "",
           (spec->flags & ALL_TOO) == ALL_TOO ? "all" : commands.data);
    print_help(spec->help);
    puts(" |");
}

static void print_options(bool markdown)
{
    for (int id = 0; id < OPTION_COUNT; id++) {
        if (option_sections[id] && markdown)
            printf("\n### %s\n\n| Option | Commands | Meaning |\n|---|---|---|\n",
                   option_sections[id]);
        else if (option_sections[id])
            printf(".SS %s\n", option_sections[id]);
        if (markdown)
            print_markdown_option(&option_specs[id]);
        else
            print_man_option(&option_specs[id]);
    }
}

int main(int argc, char **argv)
{
    bool markdown = argc > 1 && strcmp(argv[1], "markdown") == 0;
    bool skipping = false;
    for (char line[4096]; fgets(line, sizeof line, stdin);) {
        const char *version = strstr(line, "@VERSION@");
        if (strcmp(line, BEGIN_MARK) == 0 || strcmp(line, "@OPTIONS@\n") == 0) {
            fputs(markdown ? line : "", stdout);
            print_options(markdown);
            skipping = markdown;
        } else if (strcmp(line, END_MARK) == 0) {
            printf("\n%s", line);
            skipping = false;
        } else if (version) {
            printf("%.*s%s%s", (int)(version - line), line, GPULAUNCH_VERSION,
                   version + strlen("@VERSION@"));
        } else if (!skipping) {
            fputs(line, stdout);
        }
    }
    return ferror(stdin) || fflush(stdout) != 0;
}
