#include "launcher/cmd/cleanup.h"
#include "launcher/cmd/commands.h"
#include "launcher/process/front.h"

int command_clean(const struct config *config, struct error *err)
{
    AUTO_PIDS struct pids named = {0};
    return cleanup_read_pids(&named, config, err) < 0 ? -1 : front_run(config, cleanup_run);
}
