#include "launcher/gpus/reservation.h"

#include "base/abstract_socket.h"
#include "base/host.h"

#define MOST_SLOTS 256 /* any user can bind slots, and must not delay a launch that way */

static struct reservation *find(const struct reservations *all, const char *uuid, int slot)
{
    FOR_EACH (reservation, *all)
        if (reservation->slot == slot && same_text(reservation->uuid, uuid))
            return reservation;
    return NULL;
}

static struct reservation *find_or_add(struct reservations *all, const char *uuid, int slot)
{
    struct reservation *known = find(all, uuid, slot);
    if (known)
        return known;
    struct reservation *added = APPEND(all->items, all->count);
    snprintf(added->uuid, sizeof added->uuid, "%s", uuid);
    added->slot = slot;
    return added;
}

struct reservations reservations_read(char *const *env)
{
    AUTO_STRV struct strv names = {0};
    abstract_list(&names, "", 0);
    return reservations_parse(&names, env);
}

struct reservations reservations_parse(const struct strv *names, char *const *env)
{
    struct reservations all = {0};
    FOR_EACH (name, *names) {
        struct reservation read = {0};
        double since;
        /* NOLINTNEXTLINE(cert-err34-c): any number is valid in each field */
        int fields = sscanf(*name, RESERVATION_PREFIX "%63[^/]/%9d/%u/%15[^/]/%lf", read.uuid,
                            &read.slot, &read.user, read.job, &since);
        if (fields < 2 || read.slot < 0)
            continue;
        struct reservation *known = find_or_add(&all, read.uuid, read.slot);
        if (fields < 5)
            continue;
        snprintf(read.owner_name, sizeof read.owner_name, "%s", *name);
        read.age = fmax(0, clock_read(CLOCK_REALTIME) - fmax(0, since));
        read.inherited = same_text(env_get(env, "GPULAUNCH_JOB_ID"), read.job);
        *known = read;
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
}

/* False only if another process has the name. If no socket can be made, the job runs without a
 * reservation. */
static bool hold(struct reserved_gpus *held, const struct gpu *gpu, int slot, const char *suffix)
{
    AUTO_FREE char *name = xformat(RESERVATION_PREFIX "%s/%d%s", gpu->uuid, slot, suffix);
    int fd = abstract_bind(name);
    if (fd < 0)
        return errno != EADDRINUSE;
    *APPEND(held->items, held->count) = (struct held_socket){fd, make_label("%s", gpu->uuid)};
    return true;
}

bool reservation_try(struct reserved_gpus *held, const struct gpu_set *gpus,
                     struct reservations *seen, const char *job_id)
{
    AUTO_FREE int *slots = xcalloc(gpus->count, sizeof *slots);
    for (size_t i = 0; i < gpus->count; i++) {
        const struct gpu *gpu = gpus->items[i];
        while (find(seen, gpu->uuid, slots[i]))
            slots[i]++;
        if (!hold(held, gpu, slots[i], "")) {
            find_or_add(seen, gpu->uuid, slots[i]);
            while (i--)
                reservation_release_gpu(held, gpus->items[i]->uuid);
            return false;
        }
    }
    struct label owner = make_label("/%u/%s/%.1f", geteuid(), job_id, clock_read(CLOCK_REALTIME));
    for (size_t i = 0; i < gpus->count; i++)
        hold(held, gpus->items[i], slots[i], owner.text);
    held->was_released = false;
    return true;
}

void reservation_join(struct reserved_gpus *held, const struct gpu_set *gpus, const char *job_id)
{
    /* One at a time, since GPUs without a UUID would compete with each other for a slot. */
    FOR_EACH (gpu, *gpus) {
        AUTO_RESERVATIONS struct reservations taken = {0};
        while (taken.count < MOST_SLOTS &&
               !reservation_try(held, &(struct gpu_set){gpu, 1}, &taken, job_id))
            ;
    }
}

void reservation_release(struct reserved_gpus *held)
{
    while (held->count)
        close(held->items[--held->count].fd);
    held->was_released = true;
}

void reservation_release_gpu(struct reserved_gpus *held, const char *uuid)
{
    for (size_t i = held->count; i-- > 0;) {
        if (same_text(held->items[i].uuid.text, uuid)) {
            close(held->items[i].fd);
            held->items[i] = held->items[--held->count];
        }
    }
}
