/* --hosts: starts a launcher on each host, and shows them all as one job.
 *
 *     this machine                         each host
 *     supervisor -- ssh helper -- ssh ---- agent -- launcher -- ranks
 *
 * The launchers form a static job among themselves, so they need no connection to this machine once
 * they have started. Until then they wait twice in host_node_meet: when they have their GPUs or are
 * about to queue, and when they have reached node 0. So all mistakes are listed before anything
 * starts. */
#pragma once

#include "base/cause.h"
#include "launcher/hosts/notes.h"
#include "launcher/hosts/request.h"
#include "launcher/process/helper.h"
#include "launcher/process/supervisor.h"

struct host {
    const char *name;
    int slots;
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
    bool is_silent;
    bool is_lost; /* the connection has ended, but the launcher may still run */
    json_t *told; /* the latest value of each field of its hello and its news */
    int exit_code;
    char *problem; /* why it cannot take part */
    struct source sources[2];
    struct text printed; /* its standard output, under `check` and --dry-run */
};

/* It is never freed, since the supervisor then exits. */
extern struct hosts {
    struct host *items;
    size_t count;
    /* Set it once the job has begun. It may be NULL. */
    void (*on_news)(struct host *host, const json_t *news);
    struct notes messages;
} hosts;

/* Fill `request` first. Returns true once the job has begun on all hosts, or a dry run has ended.
 * Otherwise nothing runs any more, and `cause` says why. */
bool hosts_start(struct cause *cause);
/* Waits for a moment, and serves the connections. Returns false once all are closed. */
bool hosts_step(void);
/* The first host that is not lost, or NULL. */
struct host *hosts_leader(void);
/* Sends a question of launcher/job/control_server.h, whose answer comes as news. */
void host_ask(struct host *host, const char *question);
