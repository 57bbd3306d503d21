/* Known error texts, with what causes each and what to do about it. */
#pragma once

/* A secondary error is one that a rank gets because another rank failed or was stuck. */
enum secondary_error { SECONDARY_NONE = 0, SECONDARY_CLOSED, SECONDARY_TIMEOUT };

struct known_error {
    const char *id;
    /* Alternatives are separated by '|'; '*' stands for any text. Case does not matter. */
    const char *patterns;
    const char *cause;
    const char *next_step;
    enum secondary_error secondary;
};

/* The first row of the table that matches, or NULL. Secondary errors come last. */
const struct known_error *known_error_find(const char *text);
enum secondary_error known_error_secondary(const char *text);
/* What an Xid code of the NVIDIA driver means, and what to do. */
const char *known_error_xid(long long xid);
