#include "launcher/gpus/query.h"

#include "health/embedded.h"
#include "launcher/process/supervisor.h"

#define SECONDS_FOR_A_CHANGE 5 /* how long to wait for a reading that is about to change */
#define SECONDS_FOR_CUDA 20

/* CUDA opens every GPU, so even a GPU outside the job can make it hang. */
static bool read_order(struct inventory *inventory, struct question *question,
                       const struct gpu_query *query)
{
    if (query->known_order.count) {
        inventory_set_order(inventory, &query->known_order);
        return true;
    }
    question_ask_more(question, json_pack("{sb}", "all_cards", true));
    json_auto_t *answer = question_await(question, "order", fmin(query->timeout, SECONDS_FOR_CUDA),
                                         &(struct error){0});
    AUTO_STRV struct strv order = decode_texts(answer);
    if (!json_is_null(answer)) /* null: there is no CUDA to ask */
        inventory_set_order(inventory, &order);
    return json_is_null(answer) || order.count > 0;
}

/* A guess at what the inherited numbers mean could put the job on someone else's GPU. */
static void read_inherited_order(struct inventory *inventory, const struct gpu_query *query)
{
    struct question question;
    question_open(&question, &(struct helper_spec){.name = "inventory", .env = query->env},
                  json_object());
    json_auto_t *order = question_await(&question, "order", query->timeout, &(struct error){0});
    question_close(&question);
    inventory->inherited_order = decode_texts(order);
}

double query_gpus(struct inventory *inventory, const struct gpu_query *query)
{
    struct error err;
    struct question question;
    question_open(&question, &(struct helper_spec){.name = "inventory", .env = query->env},
                  json_pack("{si sf}", "depth", query->depth, "patience",
                            fmin(query->timeout / 4, SECONDS_FOR_A_CHANGE)));
    json_t *answer = question_await(&question, "inventory", query->timeout, &err);
    if (answer) {
        inventory_from_json(inventory, answer);
    } else {
        AUTO_FREE char *problem = xformat(
            "the NVIDIA driver (NVML) %s; see whether nvidia-smi answers, and what dmesg says",
            err.text);
        inventory_set_broken(inventory, problem);
    }
    const char *inherited = env_get(query->env, "CUDA_VISIBLE_DEVICES");
    bool unanswered = query->in_order && inventory->count > 1 && (!inherited || *inherited) &&
                      !read_order(inventory, &question, query);
    question_close(&question);
    if (unanswered && inherited && !strstr(inherited, "GPU-") && !strstr(inherited, "MIG-") &&
        !supervisor_stop_requests()->first)
        read_inherited_order(inventory, query);
    return question.seconds;
}

void query_libraries(struct question *question, const char *python, char *const *env)
{
    struct helper_spec spec = {
        .name = "libraries", .python = python, .source = find_libraries_py, .env = env};
    question_open(question, &spec, NULL);
}
