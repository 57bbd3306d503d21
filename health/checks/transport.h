/* Which network NCCL has used between the nodes, and why, if that is TCP. */
#pragma once

#include "health/checks/findings.h"
#include "health/checks/rdma_ports.h"
#include "health/probe/probe.h"

/* `transports` loses it after a name with a space, as in NET/AWS Libfabric/0/GDRDMA. */
#define GPUDIRECT_IN_LOG "/GDRDMA"

struct tcp_reason {
    const char *why, *fix;
};

/* Whether a probe that passed has used TCP. */
bool transport_is_tcp(const struct probe_result *result);
/* Both are NULL unless it has, although NCCL may use an active port. */
struct tcp_reason transport_tcp_reason(const struct probe_result *result,
                                       const struct rdma_use *ports);
/* What one node posts of a probe that passed. Its ports are needed only for TCP. */
json_t *transport_describe(const struct probe_result *result, const struct rdma_use *ports);
/* Combines the posts into {"network", "route", "warning", "fix"}, each a text that may be empty.
 * The route is the network in words. Any other field comes from the first post that has it. */
json_t *transport_reduce(const json_t *posts);
/* Makes cluster.transport from that. */
void check_cluster_transport(struct findings *findings, const json_t *answer);
