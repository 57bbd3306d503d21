/* A one-node job's network: its interfaces, and the address and port on which its ranks meet. */
#pragma once

#include "launcher/config/config.h"
#include "rendezvous/port.h"

/* Fails if --nccl-ifname matches no interface. An inherited setting only gets a warning. */
int network_check_interfaces(const struct config *config, struct error *err);
const char *network_master_addr(const struct config *config);
/* Reserves the wanted port. If that is busy, says who uses it and reserves a free one. */
int network_reserve_port(struct port *port, int wanted, bool listening, struct error *err);
