/* Known error texts, with what causes each and what to do about it. */
#pragma once

#include "base/text.h"

/* An echo is what a rank says when the fault is another rank's. */
enum echo { ECHO_NONE, ECHO_CLOSED, ECHO_TIMEOUT };

struct signature {
    const char *id;
    /* Alternatives are parted by '|'; '*' stands for any text. Case does not matter. */
    const char *patterns;
    const char *cause;
    const char *next_step;
    enum echo echo;
};

/* The first row of the table that matches, or NULL. Echoes come last. */
const struct signature *signature_find(const char *text);
enum echo signature_echo(const char *text);
/* What an Xid code of the NVIDIA driver means, and what to do. */
const char *signature_xid(long long xid);
