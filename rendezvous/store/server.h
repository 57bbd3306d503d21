/* The helper that serves PyTorch's store, on the listening socket that is its descriptor 4.
 *
 * It reads one message from its channel: {"world_size": N, "this_host_only": BOOL}. It sends
 *     {"refused": TEXT, "doubtful": BOOL}   it closed a connection; doubtful if that may not be a
 *                                           rank's. Each reason comes at most once a minute
 *     {"absent": [RANK...]}                 as in rendezvous/store/first_group.h, when that changes
 */
#pragma once

int store_helper_main(void);
