/* What a launcher does differently if it is a node of a job that was started with --hosts. In any
 * other launcher these functions do nothing. launcher/hosts/hosts.h has the whole design.
 *
 * Each piece of news is an object with one of these fields:
 *
 *     say       one of our messages, with its "style"
 *     stage     the node waits in host_node_meet; it may have a "problem"
 *     view      the record has changed
 *     stall     a report for --notify, as is "restart"
 *     end       the node's result; later messages are only for the host's log */
#pragma once

#include "launcher/config/config.h"

#define AGENT_FD 3 /* news goes out in frames, and the replies to "stage" come in as lines */

/* From HOST_NODE_VARIABLE. The texts are NULL in any other launcher. */
extern struct host_node {
    const char *id;
    const char *part_of; /* the id of the whole job, or "" under `check` */
    const char *log;     /* the file that has this node's output, or "" */
} host_node;

/* Call first. From then on our messages go to the agent. */
void host_node_open(void);
/* Takes ownership of `news`. Any thread may call it. */
void host_node_tell(json_t *news);
/* Call before cluster_connect. Waits until all hosts are ready, and puts an address and a port of
 * node 0 into `rdzv`. If the job is given up instead, the launcher has been told to stop. */
void host_node_meet(const struct config *config, struct rdzv_settings *rdzv, size_t gpus);
