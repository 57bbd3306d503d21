/* Reads NCCL's own log, the only place that shows its interface and its transports. */
#pragma once

/* Sends this process's log to memory. Call before NCCL is loaded. */
void nccl_log_capture(void);
/* The distinct words after `marker` in the log, joined by spaces. A word stops at any of `ends`. */
char *nccl_log_words_after(const char *marker, const char *ends);
