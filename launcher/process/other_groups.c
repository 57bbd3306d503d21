#include "launcher/process/other_groups.h"

#include "base/clock.h"
#include "base/kill_pipe.h"
#include "base/shared_server.h"
#include "launcher/process/children.h"

#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#define SCAN_EVERY 0.2
#define REST_PER_WORK 200
#define LONGEST_REST 5
#define MOST_WIRES 256

struct escapee {
    pid_t group;
    struct proc member; /* while this lives in the group, the number means the same group */
    struct tripwire wire;
};

static struct {
    struct escapee *items;
    size_t count;
    double next_scan;
} escapees;

static bool still_in_group(const struct proc *member)
{
    struct proc now;
    return proc_read(member->pid, &now) && now.started == member->started &&
           now.group == member->group;
}

/* Each takes two descriptors, which the job's own work must not lack. */
static size_t most_wires(void)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur / 8 < MOST_WIRES ? files.rlim_cur / 8 : MOST_WIRES;
}

static void watch_group(const struct proc *member)
{
    for (size_t i = 0; i < escapees.count; i++)
        if (escapees.items[i].group == member->group)
            return;
    struct escapee escapee = {.group = member->group, .member = *member};
    if (escapees.count >= most_wires() || tripwire_open(&escapee.wire) < 0)
        return;
    /* The number may have passed to a stranger's group between the scan and the aim. */
    if (tripwire_aim(&escapee.wire, member->group) == 0 && still_in_group(member) &&
        tripwire_arm(&escapee.wire) == 0)
        *APPEND(escapees.items, escapees.count) = escapee;
    else
        tripwire_release(&escapee.wire);
}

static void release_wires(const struct proc *job, size_t count)
{
    for (size_t i = escapees.count; i-- > 0;) {
        const struct proc *member = &escapees.items[i].member;
        size_t at = 0;
        while (at < count && job[at].pid != member->pid)
            at++;
        if (at == count || job[at].started != member->started || job[at].group != member->group) {
            tripwire_release(&escapees.items[i].wire);
            escapees.items[i] = escapees.items[--escapees.count];
        }
    }
}

void escapees_refresh(void)
{
    size_t count = 0;
    AUTO_FREE struct proc *job = escapees.count ? job_descendants(&count) : NULL;
    release_wires(job, count);
}

void escapees_scan(void)
{
    if (escapees.next_scan == 0)
        escapees.next_scan = clock_now() + SCAN_EVERY;
    if (clock_now() < escapees.next_scan)
        return;
    double before = clock_worked();
    size_t count;
    AUTO_FREE struct proc *all = job_descendants(&count);
    release_wires(all, count);
    for (size_t i = 0; i < count; i++)
        if (all[i].session != getpid() && all[i].state != 'Z' && !children_leads(all[i].group))
            watch_group(&all[i]);
    double rest = (clock_worked() - before) * REST_PER_WORK;
    escapees.next_scan = clock_now() + later(SCAN_EVERY, earlier(rest, LONGEST_REST));
}
