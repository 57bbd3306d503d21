/* The helper that runs one --notify command, which is in NOTIFY_VARIABLE, with its descriptor 4 as
 * the command's standard input. It sends {"failure"} when nothing of the command is left. Being a
 * process of its own, it ends the command on time whatever the supervisor is waiting for. */
#pragma once

#define SECONDS_TO_NOTIFY 10

int notify_helper_main(void);
