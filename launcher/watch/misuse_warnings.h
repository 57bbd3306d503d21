/* Common mistakes, each of which gets one warning in a job. */
#pragma once

#include "launcher/watch/rank_watch.h"

struct misuse {
    bool told_of_no_group;
    bool told_of_visible;
    bool told_of_timeout;
    bool timeout_settled; /* it has reached a rank, or we have said that it did not */
    double on_gpus_since; /* 0 until several ranks are */
};

/* Those that show in the settings. */
void misuse_review_settings(const struct config *config);
void misuse_review_count(const struct config *config, const struct allocation *allocation);
/* Those that show in the ranks. `finished`: they have all exited with 0. */
void misuse_review_ranks(struct misuse *misuse, const struct rank_watch *watch, bool finished);
