/* --hosts: starts a launcher on each host, and shows them all as one job.
 *
 *     this machine                         each host
 *     supervisor -- ssh helper -- ssh ---- agent -- launcher -- ranks
 *
 * The launchers form a static job among themselves, so they need no connection to this machine once
 * they have started. Until then they wait twice in host_node_meet: when they have their GPUs, and
 * when they have reached node 0. So all mistakes are listed before anything starts. */
#pragma once

#include "launcher/hosts/messages.h"
#include "launcher/hosts/request.h"
#include "launcher/process/helper.h"
#include "launcher/process/supervisor.h"

struct host {
    const struct listed_host *listed;
    enum {
        HOST_WAITING, /* for its turn to connect */
        HOST_CONNECTING,
        HOST_GREETED,
        HOST_RUNNING,
        HOST_EXITED, /* its launcher has, and the connection is closing */
        HOST_CLOSED,
    } state;
    struct helper helper;
    int tries;
    double since; /* the start of the last try, or of the silence; by loop_awake */
    bool is_here;
    bool is_silent;
    bool is_lost; /* the connection has ended, but the launcher may still run */
    json_t *hello;
    json_t *stage; /* its latest news of each kind, or NULL */
    json_t *end;
    int exit_code;
    char *problem; /* why it cannot take part */
    struct source sources[2];
    struct text printed; /* under `check`, its standard output */
};

/* Its owner sets the first three members. It is never freed, since the supervisor then exits. */
struct hosts {
    struct request request;
    /* For all news but messages and stages. It may be NULL. */
    void (*on_news)(void *context, struct host *host, json_t *news);
    void *context;

    struct host *items;
    size_t count;
    bool has_begun; /* all hosts have passed both stages */
    bool is_ending;
    struct stop_requests forwarded;
    double ping_at;
    struct host_messages messages;
};

/* Returns NULL once the job has begun on all hosts, or a dry run has ended. Otherwise nothing runs
 * any more, and it returns the table of the hosts that cannot take part, which is empty if the
 * launcher was told to stop. */
char *hosts_start(struct hosts *hosts);
/* Waits for a moment, and serves the connections. Returns false once all are closed. */
bool hosts_step(struct hosts *hosts);
/* The first host that is not lost, or NULL. */
struct host *hosts_leader(const struct hosts *hosts);
/* Sends a question of launcher/job/control_server.h, whose answer comes as news. Returns false if
 * the host's launcher does not run. */
bool host_ask(struct host *host, const char *question);
