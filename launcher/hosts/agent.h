/* The process that ssh starts on each host. It starts the host's launcher as its standard input
 * says, and sends that launcher's output and news to its standard output, all in frames.
 *
 * It also writes the output to a file, as --detach does. If the connection is lost, the job goes
 * on, and that file and the node's record stay. Otherwise it removes both at the end. */
#pragma once

int agent_helper_main(void);
