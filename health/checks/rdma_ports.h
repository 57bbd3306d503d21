/* The node's InfiniBand, RoCE and EFA ports, as /sys shows them, and which of them NCCL may use. */
#pragma once

#include "health/gpus/nccl_settings.h"

#define RDMA_NO_DEVICE "its file in /dev/infiniband is missing here, or may not be opened"
#define RDMA_DEVICE_FIX                                                                            \
    "docker run --device=/dev/infiniband  # in Kubernetes, request the RDMA resource; on a host, " \
    "sudo modprobe ib_uverbs"

struct rdma_port {
    struct label name;  /* "mlx5_0:1" */
    struct label kind;  /* the adapter's model, and the link layer */
    struct label layer; /* "InfiniBand" or "Ethernet"; EFA has neither */
    struct label state; /* "4: ACTIVE" */
    bool is_active;
    bool is_disabled; /* it was turned off, or is an Ethernet port with no link */
    bool has_device;  /* we may open its file in /dev/infiniband */
    int rate;         /* in Gb/s; -1 if unknown */
};

/* One block, which the caller frees. */
struct rdma_ports {
    size_t count;
    struct rdma_port items[];
};

/* For the supervisor's sequential code. NULL if the adapters' firmware takes too long. */
struct rdma_ports *rdma_ports_await(void);

/* The name of the setting that keeps NCCL from using the port, or NULL. */
const char *rdma_port_excluded_by(const struct rdma_port *port,
                                  const struct nccl_settings *settings);
/* It is active, we may open it, and no setting excludes it. */
bool rdma_port_is_usable(const struct rdma_port *port, const struct nccl_settings *settings);

/* What the active ports give NCCL. */
struct rdma_use {
    int wanted;               /* how many of them no setting excludes */
    int count, rate;          /* of those that are usable, and their Gb/s together; -1 if unknown */
    bool needs_plugin;        /* one of those does */
    struct label excluded_by; /* the NAME=VALUE that excludes one of the others, or "" */
};

/* `ports` may be NULL. */
struct rdma_use rdma_ports_use(const struct rdma_ports *ports,
                               const struct nccl_settings *settings);
