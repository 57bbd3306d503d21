/* How the endpoint answers each kind of post. */
#include "health/ranks/failure_report.h"
#include "launcher/check/multinode.h"
#include "launcher/watch/hang_check.h"

#include <string.h>

/* The first that says anything. */
static json_t *first_post(const json_t *posts)
{
    size_t i;
    json_t *post;
    json_array_foreach (posts, i, post)
        if (json_object_size(post))
            return json_incref(post);
    return NULL;
}

json_t *cluster_judge(const char *key, const json_t *posts)
{
    static const struct {
        const char *name;
        json_t *(*judge)(const json_t *posts);
    } table[] = {
        {"swept", failure_report},      {"hearing", hang_check_judge},
        {"facts", cluster_judge_facts}, {"door", cluster_judge_doors},
        {"reach", cluster_judge_reach}, {"offers", cluster_judge_offers},
        {"probe", cluster_judge_probe},
    };
    for (size_t i = 0; i < COUNT_OF(table); i++)
        if (strcspn(key, "/") == strlen(table[i].name) && starts_with(key, table[i].name))
            return table[i].judge(posts);
    return first_post(posts);
}
