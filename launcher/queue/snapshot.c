#include "launcher/queue/snapshot.h"

#include "base/abstract_socket.h"
#include "launcher/gpus/auto_pick.h"

static uint64_t bit_of(const struct inventory *inventory, const struct gpu *gpu)
{
    return gpu && gpu - inventory->gpus < QUEUE_GPUS ? 1ULL << (gpu - inventory->gpus) : 0;
}

uint64_t snapshot_bits(const struct inventory *inventory, const struct gpu_set *gpus)
{
    uint64_t bits = 0;
    for (size_t i = 0; i < gpus->count; i++)
        bits |= bit_of(inventory, gpus->gpus[i]);
    return bits;
}

/* Jobs inside a job share that job's GPUs, so they have a queue of their own. */
static uint32_t find_view(const struct inventory *inventory, const struct reservations *reserved)
{
    AUTO_TEXT struct text seen = {0};
    for (size_t i = 0; i < reserved->count && !seen.length; i++)
        text_printf(&seen, "%s", reserved->items[i].inherited ? reserved->items[i].job : "");
    for (size_t i = 0; i < inventory->count; i++)
        text_printf(&seen, "/%s", inventory->gpus[i].uuid);
    return text_checksum(text_get(&seen)) & TICKET_LAST_VIEW;
}

static void add_reservation(struct queue_facts *facts, const struct inventory *inventory,
                            const struct reservation *reservation)
{
    const struct gpu *gpu = inventory_find(inventory, reservation->uuid);
    uint64_t bit = bit_of(inventory, gpu);
    size_t at = 0;
    while (at < facts->holding_count && facts->holdings[at].user != reservation->user)
        at++;
    if (at == facts->holding_count)
        APPEND(facts->holdings, facts->holding_count)->user = reservation->user;
    facts->holdings[at].gpus |= bit;
    facts->holdings[at].unseen += !bit;
    if (!bit)
        return;
    double *oldest = &facts->reserved_since[gpu - inventory->gpus];
    *oldest = fmin(*oldest > 0 ? *oldest : INFINITY, facts->now - reservation->age);
}

static struct strv with_prefix(const struct strv *names, const char *prefix)
{
    struct strv found = {0};
    for (size_t i = 0; i < names->count; i++)
        if (starts_with(names->items[i], prefix))
            strv_add(&found, names->items[i] + strlen(prefix));
    return found;
}

struct snapshot snapshot_take(const struct inventory *inventory, char *const *env)
{
    AUTO_STRV struct strv names = {0};
    abstract_list(&names, "", 0);
    AUTO_STRV struct strv slots = with_prefix(&names, RESERVATION_PREFIX);
    AUTO_STRV struct strv tickets = with_prefix(&names, TICKET_PREFIX);
    struct snapshot snapshot = {.reserved = reservations_parse(&slots, env),
                                .facts.now = clock_read(CLOCK_REALTIME)};
    const struct reservations *reserved = &snapshot.reserved;
    snapshot.view = find_view(inventory, reserved);
    snapshot.tickets = tickets_parse(&tickets, snapshot.view);
    for (size_t i = 0; i < reserved->count; i++) {
        if (!*reserved->items[i].job || reserved->items[i].inherited)
            continue;
        add_reservation(&snapshot.facts, inventory, &reserved->items[i]);
        tickets_remove(&snapshot.tickets, (uint32_t)strtoul(reserved->items[i].job, NULL, 16));
    }
    for (size_t i = 0; i < inventory->count && i < QUEUE_GPUS; i++) {
        int64_t room = gpu_room(&inventory->gpus[i], reserved);
        if (room == GPU_ROOM_IDLE)
            snapshot.facts.idle |= 1ULL << i;
        else
            snapshot.facts.room_mib[i] = (unsigned)(room >> 20);
    }
    return snapshot;
}

void snapshot_free(struct snapshot *snapshot)
{
    reservations_free(&snapshot->reserved);
    tickets_free(&snapshot->tickets);
    free(snapshot->facts.holdings);
}

uint64_t snapshot_checksum(struct strv *owners)
{
    AUTO_STRV struct strv names = {0};
    abstract_list(&names, "", 0);
    strv_free(owners);
    uint64_t sum = 0;
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        if (starts_with(name, RESERVATION_PREFIX) || starts_with(name, TICKET_PREFIX))
            sum += text_checksum(name);
        if (reservation_is_owner_name(name))
            strv_add(owners, name);
    }
    return sum;
}
