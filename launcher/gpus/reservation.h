/* Reservations tell launchers of GPUs that NVML does not yet show as taken. They stop nobody.
 *
 * A job holds two names of base/abstract_socket.h for each GPU:
 *
 *     gpu/UUID/SEAT                   of launchers that want one seat, one gets it
 *     gpu/UUID/SEAT/UID/JOB/SINCE     says who has it; made once the job has all of its seats
 *
 * Every launcher takes the first seat that it saw free, so two that saw the same thing collide.
 * Seats after the first are for GPUs that jobs share. */
#pragma once

#include "health/gpus/inventory.h"

#define AUTO_RESERVATIONS __attribute__((cleanup(reservations_free)))

/* By then a job's ranks show in NVML, if they ever will. */
#define SECONDS_TO_SETTLE 120

struct reservation {
    char uuid[64];
    int slot;
    char job[16]; /* "" while its launcher is still gathering seats */
    uid_t user;
    double age;
    bool inherited; /* by the job inside which we run, so it is ours to use */
};

struct reservations {
    struct reservation *items;
    size_t count;
};

struct reservations reservations_read(char *const *env);
/* From the names, less "gpu/", which any user may have made. */
struct reservations reservations_parse(const struct strv *names, char *const *env);
/* Adds "reserved by ann for job 1a2b3c4d, 5 s ago". */
void reservation_describe(struct text *text, const struct reservation *reservation);
void reservations_free(struct reservations *reservations);

/* The names that one job holds. */
struct reserved_gpus {
    int *fds;
    size_t count;
};

/* Reserves all of the GPUs or none. A slot that was taken since `seen` was read is added to it. */
bool reservation_try(struct reserved_gpus *held, const struct gpu_set *gpus,
                     struct reservations *seen, const char *job_id);
/* Reserves them beside whoever else has. */
void reservation_join(struct reserved_gpus *held, const struct gpu_set *gpus, const char *job_id);
void reservation_release(struct reserved_gpus *held);
