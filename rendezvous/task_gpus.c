#include "rendezvous/task_gpus.h"

struct task_post {
    json_int_t node, task, allocated;
    const json_t *gpus;
    json_t *answer;
};

/* On each node, the tasks that have GPUs come first. */
static int compare(const void *left, const void *right)
{
    const struct task_post *a = left;
    const struct task_post *b = right;
    if (a->node != b->node)
        return a->node < b->node ? -1 : 1;
    if (!json_array_size(a->gpus) != !json_array_size(b->gpus))
        return json_array_size(a->gpus) ? -1 : 1;
    return (a->task > b->task) - (a->task < b->task);
}

json_t *task_gpus_divide(const json_t *posts)
{
    size_t count = json_array_size(posts);
    AUTO_FREE struct task_post *tasks = xcalloc(count, sizeof *tasks);
    json_t *each = json_array();
    for (size_t i = 0; i < count; i++) {
        const json_t *post = json_array_get(posts, i);
        tasks[i] = (struct task_post){field_int(post, "node"), field_int(post, "task"),
                                      field_int(post, "allocated"), json_object_get(post, "gpus"),
                                      json_object()};
        json_array_append_new(each, tasks[i].answer);
    }
    qsort(tasks, count, sizeof *tasks, compare);
    json_auto_t *taken = json_array();
    int launchers = 0;
    json_int_t unused = 0;
    for (size_t i = 0; i < count; i++) {
        bool first = i == 0 || tasks[i].node != tasks[i - 1].node;
        if (first)
            json_array_clear(taken);
        json_t *kept = json_array();
        for (size_t gpu = 0; gpu < json_array_size(tasks[i].gpus); gpu++)
            if (array_add_once(taken, json_array_get(tasks[i].gpus, gpu)))
                json_array_append_new(kept, json_integer((json_int_t)gpu));
        int rank = first || json_array_size(kept) ? launchers++ : -1;
        fields_add(tasks[i].answer, json_pack("{so so}", "rank", encode_known(rank), "kept", kept));
        bool last = i + 1 == count || tasks[i + 1].node != tasks[i].node;
        if (last && tasks[i].allocated > (json_int_t)json_array_size(taken))
            unused += tasks[i].allocated - (json_int_t)json_array_size(taken);
    }
    return json_pack("{si sI so}", "launchers", launchers, "unused", unused, "each", each);
}
