#include "launcher/check/report.h"
#include "launcher/hosts/commands.h"
#include "launcher/hosts/hosts.h"
#include "launcher/process/front.h"
#include "launcher/ranks/plan.h"
#include "launcher/records/result_file.h"

static int supervise(void *junit, struct error *err)
{
    result_file_begin(junit);
    AUTO_CAUSE struct cause cause = {0};
    if (!hosts_start(&cause)) {
        say_failure("%s", cause.message);
        return cause.exit_code;
    }
    while (hosts_step())
        ;
    if (supervisor_check_stop(err) < 0)
        return -1;
    json_auto_t *results = json_array();
    FOR_EACH (host, hosts) {
        struct label why = make_label("its check has exited with code %d", host->exit_code);
        json_array_append_new(results,
                              json_pack("{ss so? ss}", "host", host->name, "check",
                                        json_loads(text_get(&host->printed), 0, NULL), "problem",
                                        host->is_lost ? "the connection was lost" : why.text));
    }
    return check_report_hosts(request.config, results, junit, err);
}

int check_on_hosts(const struct config *config, struct error *err)
{
    static struct result_file *junit;
    static char *python;
    AUTO_FREE char *why_none = NULL;
    if (config->command.count)
        return FAIL(err, EXIT_USAGE, "check takes no script, but was given '%s'",
                    config->command.items[0]);
    if (config->check.junit &&
        !(junit = result_file_check("--junit", config->check.junit, config->env, err)))
        return -1;
    program_find_python_to_check(config, &python, &why_none, err);
    request = (struct request){config, .python = python};
    return front_run(&(struct supervision){supervise, junit, config->stop_signals,
                                           config->longest_shutdown, config->env, 0});
}
