#include "launcher/check/report.h"
#include "launcher/hosts/commands.h"
#include "launcher/hosts/hosts.h"

int check_on_hosts(const struct config *config, const char *python, struct result_file *junit,
                   struct error *err)
{
    request = (struct request){config, .python = python};
    result_file_begin(junit);
    AUTO_CAUSE struct cause cause = {0};
    if (!hosts_start(&cause)) {
        say_failure("%s", cause.message);
        return cause.exit_code;
    }
    while (hosts_step())
        say_progress("checking %zu host%s", hosts.count, plural(hosts.count));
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
    return check_report_hosts(config, results, junit, err);
}
