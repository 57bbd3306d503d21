/* The script of a job with --wait, which may start hours after it was typed. */
#pragma once

#include "launcher/job/state.h"

#define AUTO_QUEUED_SCRIPT __attribute__((cleanup(queued_script_free)))

struct queued_script {
    char *path; /* NULL if it is not known */
    char *text;
};

/* Reads the script, and fails if Python finds a syntax error in it. */
int queued_script_check(struct queued_script *script, const struct job *job, struct error *err);
/* Warns if its text is no longer the same. */
void queued_script_compare(const struct queued_script *script);
void queued_script_free(struct queued_script *script);
