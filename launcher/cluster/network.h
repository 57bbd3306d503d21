/* A one-node job's network: its interfaces, and the address and port on which its ranks meet. */
#pragma once

#include "launcher/config/config.h"
#include "rendezvous/port.h"

/* Refuses an --nccl-ifname that admits no interface, and warns of such an inherited setting. */
int network_check_interfaces(const struct config *config, struct error *err);
const char *network_master_addr(const struct config *config);
/* Takes the wanted port, or, with a notice that names its holder, a free one. */
int network_reserve_port(struct port *port, int wanted, bool listening, struct error *err);
