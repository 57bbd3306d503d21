/* The network interfaces that NCCL and gloo use.
 *
 * Between nodes they keep their own choice, which is often the fast one, unless it is loopback or
 * virtual, or another node cannot reach it. Then they get the interface of the link between the
 * launchers, which is known to work. The user's own setting is never changed. */
#pragma once

#include "health/checks/findings.h"
#include "health/gpus/nccl_settings.h"
#include "launcher/cluster/cluster.h"

/* Fails if --nccl-ifname matches no interface. An inherited setting only gets a warning. */
int network_check_interfaces(const struct config *config, struct error *err);

struct network {
    char *const *env; /* the ranks' */
    const struct nccl_settings *settings;
    struct strv *chosen; /* the variables that we set; they are kept from round to round */
    struct error *err;
};

/* All nodes call it together. It makes the finding cluster.network, and fails only if the round is
 * stopped. */
int network_choose_interfaces(struct network network, struct findings *findings);
/* Makes NCCL use the link's interface, unless one is set. Returns whether that changes anything. */
bool network_move_nccl_to_link(struct network network);
/* The reducer of the key "addresses": each node gets the next one's post. */
json_t *network_reduce_addresses(const json_t *posts);
