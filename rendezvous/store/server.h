/* The helper that serves PyTorch's store, on the listening socket that is its descriptor 4. It is
 * new for each attempt: in rank 0 it would end too early, in the supervisor it would stop with
 * that, and kept across attempts it would serve dead ranks' addresses.
 *
 * It never refuses a client that could be one of the job's ranks. It reads one message from its
 * channel:
 *     "world_size"
 *     "one_node"       serve only this host: root, and the users that the job's processes run as
 *     "addresses"      the descriptor of a file with one on each line: serve those, and this host
 *     "clients_wait"   each client of this torch waits for a reply when it has connected
 * With neither "one_node" nor "addresses" it serves all. It sends
 *     {"refused": TEXT, "doubtful": BOOL}   it closed a connection; doubtful if that may not be a
 *                                           rank's. Any other text is sent once
 *     {"absent": [RANK...]}                 as first_group_absent returns, when that changes
 */
#pragma once

int store_helper_main(void);
