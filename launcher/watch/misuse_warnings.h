/* Common mistakes, each of which gets one warning in a job. */
#pragma once

#include "launcher/watch/rank_watch.h"

struct misuse {
    bool told_of_timeout;
    bool hang_timeout_settled; /* it applies, or we have warned that it does not */
    bool timeout_settled;      /* --nccl-timeout was applied, or we have warned that it was not */
    double on_gpus_since;      /* 0 until several ranks use GPUs */
};

/* Mistakes in the options and variables. */
void misuse_review_settings(const struct config *config);
void misuse_review_count(const struct config *config, const struct allocation *allocation);
/* Mistakes that show while the ranks run. `finished`: they have all exited with 0. */
void misuse_review_ranks(struct misuse *misuse, const struct rank_watch *watch, bool finished);
