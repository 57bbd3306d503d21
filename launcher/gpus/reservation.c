#include "launcher/gpus/reservation.h"

#include "base/abstract_socket.h"
#include "base/clock.h"
#include "base/parse.h"
#include "base/proc.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_SEATS 64

static struct {
    int *fds;
    size_t count;
} held;

static struct reservation *find(const struct reservations *all, const char *uuid, int seat)
{
    for (size_t i = 0; i < all->count; i++)
        if (all->items[i].seat == seat && strcmp(all->items[i].uuid, uuid) == 0)
            return &all->items[i];
    return NULL;
}

static struct reservation *note(struct reservations *all, const char *uuid, int seat)
{
    struct reservation *known = find(all, uuid, seat);
    if (known)
        return known;
    struct reservation *added = APPEND(all->items, all->count);
    snprintf(added->uuid, sizeof added->uuid, "%s", uuid);
    added->seat = seat;
    return added;
}

struct reservations reservations_read(char *const *env)
{
    AUTO_STRV struct strv names = {0};
    claim_list(&names, "gpu/", 0);
    return reservations_parse(&names, env);
}

struct reservations reservations_parse(const struct strv *names, char *const *env)
{
    struct reservations all = {0};
    const char *outer_job = env_get(env, "GPULAUNCH_JOB_ID");
    for (size_t i = 0; i < names->count; i++) {
        AUTO_STRV struct strv parts = strv_split(names->items[i], "/");
        int seat;
        double since;
        if (parts.count < 2 || !parse_int(parts.items[1], 0, INT_MAX, &seat))
            continue;
        struct reservation *reservation = note(&all, parts.items[0], seat);
        if (parts.count < 5 || !parse_number(parts.items[4], &since))
            continue;
        reservation->user = (uid_t)strtoul(parts.items[2], NULL, 10);
        snprintf(reservation->job, sizeof reservation->job, "%s", parts.items[3]);
        reservation->age = later(0, clock_read(CLOCK_REALTIME) - since);
        reservation->inherited = outer_job && strcmp(outer_job, reservation->job) == 0;
    }
    return all;
}

void reservation_describe(struct text *text, const struct reservation *reservation)
{
    if (*reservation->job)
        text_printf(text, "reserved by %s for job %s, %s ago", user_name(reservation->user).text,
                    reservation->job, show_duration(reservation->age).text);
    else
        text_printf(text, "being reserved by another launcher");
}

void reservations_free(struct reservations *reservations)
{
    free(reservations->items);
    *reservations = (struct reservations){0};
}

/* False only if someone else has it: where no socket can be made, the job goes on unreserved. */
static bool hold(char *name)
{
    AUTO_FREE char *owned = name;
    int fd = claim_name(owned);
    if (fd >= 0)
        *APPEND(held.fds, held.count) = fd;
    return fd >= 0 || errno != EADDRINUSE;
}

static bool take_seat(const struct gpu *gpu, int seat)
{
    return hold(xformat("gpu/%s/%d", gpu->uuid, seat));
}

static void sign(const struct gpu *gpu, int seat, const char *job_id)
{
    hold(xformat("gpu/%s/%d/%u/%s/%.1f", gpu->uuid, seat, geteuid(), job_id,
                 clock_read(CLOCK_REALTIME)));
}

bool reservation_try(const struct gpu_set *gpus, struct reservations *seen, const char *job_id)
{
    AUTO_FREE int *seats = xcalloc(gpus->count, sizeof *seats);
    for (size_t i = 0; i < gpus->count; i++) {
        while (find(seen, gpus->gpus[i]->uuid, seats[i]))
            seats[i]++;
        if (!take_seat(gpus->gpus[i], seats[i])) {
            note(seen, gpus->gpus[i]->uuid, seats[i]);
            reservation_release();
            return false;
        }
    }
    for (size_t i = 0; i < gpus->count; i++)
        sign(gpus->gpus[i], seats[i], job_id);
    return true;
}

void reservation_join(const struct gpu_set *gpus, const char *job_id)
{
    for (size_t i = 0; i < gpus->count; i++) {
        int seat = 0;
        while (seat < MOST_SEATS && !take_seat(gpus->gpus[i], seat))
            seat++;
        sign(gpus->gpus[i], seat, job_id);
    }
}

void reservation_release(void)
{
    while (held.count)
        close(held.fds[--held.count]);
    free_at(&held.fds);
}
