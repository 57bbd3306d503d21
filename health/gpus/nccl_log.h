/* Reads NCCL's own log, which alone tells its interface and its transports. */
#pragma once

/* Sends this process's log to memory. Call before NCCL is loaded. */
void nccl_log_capture(void);
/* The distinct words that follow `marker` in the log, each up to one of `ends`, parted by spaces.
 */
char *nccl_log_words_after(const char *marker, const char *ends);
