#include "base/file.h"
#include "launcher/cmd/commands.h"
#include "launcher/cmd/ps_data.h"
#include "launcher/process/front.h"

#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define SECONDS_TO_WATCH 1

static int show(const struct config *config)
{
    AUTO_GPU_USAGE struct gpu_usage gpu_usage = {0};
    struct error err;
    if (gpu_usage_make(&gpu_usage, config, READ_MARKED, SECONDS_TO_WATCH, &err) < 0)
        return err.exit_code;
    json_auto_t *overview = overview_make(&gpu_usage, config);
    struct winsize window = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
    AUTO_FREE char *text = config->check.json
                               ? encode_document(overview)
                               : overview_screen(overview, window.ws_col ? window.ws_col : 200);
    if (config->check.json)
        file_write_all(STDOUT_FILENO, text, strlen(text));
    else
        gpu_usage_print(text);
    return 0;
}

int command_ps(const struct config *config, struct error *err)
{
    if (config->command.count)
        return FAIL(
            err, EXIT_USAGE,
            "ps takes no operand, but was given '%s'; to launch a script named ps, write ./ps",
            config->command.items[0]);
    return front_run(config, show);
}
