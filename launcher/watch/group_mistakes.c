#include "launcher/watch/group_mistakes.h"

#include "base/proc.h"

#define LEAVE_OUT                                                                                  \
    "\nleave out rank= and world_size=, and do not set RANK or WORLD_SIZE in the script"
#define KEEP_ADDRESS                                                                               \
    "\nleave out init_method=, and do not set MASTER_ADDR or MASTER_PORT in the script"

/* For a moment, one rank may still be in a group's start while another is in the next one's. */
static bool is_waiting(const struct rank_state *rank, double now)
{
    return rank->running && rank->joining && rank->group.port > 0 && rank->group.rank >= 0 &&
           rank->group.world_size > 0 && now > rank->moved_at + 1;
}

static bool has_started_others(const struct rank_state *rank)
{
    AUTO_PROCS struct procs children = proc_descendants(rank->reporter, NULL);
    return children.count > 0;
}

static char *own_mistake(const struct rank_state *rank, const struct membership *job)
{
    const struct group_arguments *given = &rank->group;
    if (given->rank >= given->world_size)
        return xformat("rank %d called init_process_group as rank %d of only %d" LEAVE_OUT,
                       rank->rank, given->rank, given->world_size);
    if (rank->is_child)
        return NULL;
    /* A job of one rank may start the others itself. */
    if (given->world_size > job->world_size && given->port == job->master_port &&
        (job->world_size > 1 || !has_started_others(rank)))
        return xformat(
            "rank %d waits in init_process_group for %d ranks, but the job has %d" LEAVE_OUT,
            rank->rank, given->world_size, job->world_size);
    if (job->node_rank == 0 || given->world_size != job->world_size)
        return NULL;
    if (given->rank != rank->rank && (size_t)given->rank == rank->local)
        return xformat("rank %d called init_process_group as rank %d, its local rank, which a rank "
                       "on node 0 has too" LEAVE_OUT,
                       rank->rank, given->rank);
    bool job_on_loopback = starts_with(job->master_addr, "127.") ||
                           strcmp(job->master_addr, "localhost") == 0 ||
                           strcmp(job->master_addr, "::1") == 0;
    if (given->on_loopback && !job_on_loopback)
        return xformat("rank %d looks for rank 0 on its own host, but that runs on %s" KEEP_ADDRESS,
                       rank->rank, job->master_addr);
    return NULL;
}

static char *mistake_between(const struct rank_state *a, const struct rank_state *b,
                             const struct membership *job)
{
    if (a->group.port != b->group.port)
        return a->is_child || a->group.world_size != job->world_size ||
                       b->group.world_size != job->world_size
                   ? NULL
                   : xformat("rank %d waits in init_process_group on port %d, and rank %d on port "
                             "%d" KEEP_ADDRESS,
                             a->rank, a->group.port, b->rank, b->group.port);
    if (a->group.world_size != b->group.world_size)
        return xformat("rank %d called init_process_group with a world size of %d, and rank %d "
                       "with %d" LEAVE_OUT,
                       a->rank, a->group.world_size, b->rank, b->group.world_size);
    if (a->group.rank == b->group.rank && a->group.world_size > 1)
        return xformat("pids %d and %d both called init_process_group as rank %d of %d%s",
                       a->reporter, b->reporter, a->group.rank, a->group.world_size,
                       a->is_child ? "" : LEAVE_OUT);
    return NULL;
}

char *group_mistake(const struct rank_state *ranks, size_t count, const struct membership *job,
                    double now)
{
    char *mistake = NULL;
    for (size_t i = 0; i < count && !mistake; i++) {
        if (!is_waiting(&ranks[i], now))
            continue;
        mistake = own_mistake(&ranks[i], job);
        for (size_t j = 0; j < i && !mistake; j++)
            mistake =
                is_waiting(&ranks[j], now) ? mistake_between(&ranks[j], &ranks[i], job) : NULL;
    }
    return mistake;
}
