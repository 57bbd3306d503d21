#include "launcher/process/snapshot.h"

#include "base/file.h"

#include <sys/socket.h>

struct job_process *snapshot_find(const struct job_snapshot *job, pid_t pid)
{
    FOR_EACH (process, *job)
        if (process->proc.pid == pid)
            return process;
    return NULL;
}

void snapshot_update(struct job_snapshot *job, const struct procs *listed, double now)
{
    struct job_snapshot old = *job;
    *job = (struct job_snapshot){.items = xcalloc(listed->count, sizeof *job->items), .at = now};
    FOR_EACH (proc, *listed) {
        struct job_process *process = &job->items[job->count];
        process->proc = *proc;
        process->parent = snapshot_find(job, process->proc.parent);
        const struct job_process *before = snapshot_find(&old, process->proc.pid);
        if (before && proc_is_same(&before->proc, &process->proc))
            process->notes = before->notes;
        job->count++;
    }
    FOR_EACH (process, old) {
        procs_free(&process->threads);
        open_files_free(&process->files);
        free(process->outputs);
    }
    free(old.items);
    free(old.connections);
}

bool descends_from(const struct job_process *process, pid_t root)
{
    const struct job_process *above = process;
    while (above && above->proc.pid != root)
        above = above->parent;
    return above && process->proc.state != 'Z';
}

struct proc_io process_io(struct job_process *process)
{
    if (process->io.all == 0)
        process->io = proc_io(process->proc.pid);
    return process->io;
}

const struct procs *process_threads(struct job_process *process)
{
    if (!process->threads.count)
        process->threads = proc_threads(process->proc.pid);
    return &process->threads;
}

/* An inode is the first member of a connection. */
static int by_inode(const void *a, const void *b)
{
    unsigned first = *(const unsigned *)a;
    unsigned second = *(const unsigned *)b;
    return (first > second) - (first < second);
}

/* NULL if the descriptor is no TCP socket, or if the kernel cannot say. */
static struct tcp_socket *find_connection(struct job_snapshot *job, const char *link)
{
    if (!starts_with(link, "socket:["))
        return NULL;
    if (!job->connections) {
        job->connections = xcalloc(1, sizeof *job->connections);
        tcp_find(&job->connections, &job->connection_count, AF_INET, NULL);
        tcp_find(&job->connections, &job->connection_count, AF_INET6, NULL);
        qsort(job->connections, job->connection_count, sizeof *job->connections, by_inode);
    }
    unsigned inode = (unsigned)number_after(link, "[");
    return bsearch(&inode, job->connections, job->connection_count, sizeof *job->connections,
                   by_inode);
}

static struct open_file *process_files(struct job_process *process)
{
    if (!process->files)
        process->files = proc_open_files(process->proc.pid);
    return process->files;
}

double process_traffic(struct job_snapshot *job, struct job_process *process)
{
    double bytes = 0;
    for (struct open_file *file = process_files(process); file->link; file++) {
        const struct tcp_socket *connection = find_connection(job, file->link);
        if (connection)
            bytes += connection->sent + connection->received;
    }
    return bytes;
}

/* Returns whether it is a file that is open for writing. */
static bool read_position(struct job_output *output, pid_t pid)
{
    bool is_device = starts_with(output->link, "/dev/") && !starts_with(output->link, "/dev/shm/");
    if (*output->link != '/' || is_device)
        return false;
    AUTO_FREE char *info = file_read("/proc/%d/fdinfo/%d", pid, output->fd);
    long long flags = number_after(info, "flags:");
    output->bytes = (double)number_after(info, "pos:");
    output->appends = flags & O_APPEND;
    output->is_write_only = (flags & O_ACCMODE) == O_WRONLY;
    return flags >= 0 && (flags & O_ACCMODE) != O_RDONLY;
}

struct job_output *process_outputs(struct job_snapshot *job, struct job_process *process)
{
    if (process->outputs)
        return process->outputs;
    size_t count = 0;
    for (struct open_file *file = process_files(process); file->link; file++) {
        struct job_output output = {
            .fd = file->fd, .link = file->link, .connection = find_connection(job, file->link)};
        if (output.connection)
            output.bytes = output.connection->sent;
        if (output.connection || read_position(&output, process->proc.pid))
            *APPEND(process->outputs, count) = output;
    }
    APPEND(process->outputs, count)->link = NULL;
    return process->outputs;
}
