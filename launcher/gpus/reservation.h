/* Reservations show other launchers a GPU as taken before NVML does. They are not enforced.
 *
 * A job holds two abstract sockets (base/abstract_socket.h) for each GPU. They need no shared
 * folder, work between users, and end with their holder:
 *
 *     gpu/UUID/SLOT                   the lock: only one launcher can bind it
 *     gpu/UUID/SLOT/UID/JOB/SINCE     says who has it; made once the job has all of its slots
 *
 * Every launcher takes the first slot that it saw free, so two that saw the same thing collide.
 * Slots after the first are for GPUs that jobs share. */
#pragma once

#include "health/gpus/inventory.h"

#define AUTO_RESERVATIONS __attribute__((cleanup(reservations_free)))

#define RESERVATION_PREFIX "gpu/"

/* After this time a job's ranks show in NVML, if they use the GPU at all. */
#define SECONDS_TO_SETTLE 120

struct reservation {
    char uuid[64];
    int slot;
    char job[16];         /* "" while its launcher is still taking slots */
    char owner_name[108]; /* of the second socket, which no other launcher ever needs to bind */
    uid_t user;
    double age;
    bool inherited; /* it belongs to the job that started us, so we may use the GPU */
};

struct reservations {
    struct reservation *items;
    size_t count;
};

struct reservations reservations_read(char *const *env);
/* `names` are of any sockets. Any user can make them, so they are not trusted. */
struct reservations reservations_parse(const struct strv *names, char *const *env);
/* Adds "reserved by ann for job 1a2b3c4d, 5 s ago". */
void reservation_describe(struct text *text, const struct reservation *reservation);
void reservations_free(struct reservations *reservations);

/* The sockets that one job holds. */
struct reserved_gpus {
    struct held_socket {
        int fd;
        struct label uuid;
    } *items;
    size_t count;
    bool was_released; /* all of them, and the job has taken none since */
};

/* Adds all of the GPUs or none. A slot that was taken since `seen` was read is added to it. */
bool reservation_try(struct reserved_gpus *held, const struct gpu_set *gpus,
                     struct reservations *seen, const char *job_id);
/* Reserves the GPUs even if other jobs have reserved them too. */
void reservation_join(struct reserved_gpus *held, const struct gpu_set *gpus, const char *job_id);
void reservation_release(struct reserved_gpus *held);
void reservation_release_gpu(struct reserved_gpus *held, const char *uuid);
