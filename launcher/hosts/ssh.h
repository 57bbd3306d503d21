/* The connection to one host. */
#pragma once

#include "base/text.h"

/* The helper that holds it. It reads {"command", "host", "path"} from its channel, and starts the
 * host's agent: over ssh, or directly if the host is this machine. It then passes on what it reads,
 * and the agent's output goes to the channel. It exits with ssh's code.
 *
 * It outlives the launcher's other processes. A host cannot tell their death from a lost
 * connection, so the helper then tells the host to kill the job, however long that takes. */
int ssh_helper_main(void);

/* The cause, and on a second line the fix, if the helper has ended before the agent's hello. */
char *ssh_explain(const char *output, int exit_code);
/* Whether sshd has closed the connection at once, as it does when too many are being opened. */
bool ssh_was_turned_away(const char *output);
