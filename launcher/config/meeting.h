/* Where the ranks meet: torchrun's many ways of saying it, and srun's, reduced to one. */
#pragma once

#include "launcher/config/option_values.h"
#include "rendezvous/settings.h"
#include "rendezvous/slurm.h"

struct meeting_config {
    /* On one node. */
    const char *address;  /* for MASTER_ADDR; NULL if none was given */
    bool address_is_hint; /* torchrun would drop it, so it may be some other machine's */
    int port;             /* 0 for any */

    const char *run_id;        /* NULL for a new UUID */
    struct rdzv_settings rdzv; /* in force if terms.most is above 1 */
    enum slurm_role slurm;
};

struct config;
void config_read_meeting(struct config *config, struct reader *reader);
