#include "launcher/ranks/torch_store.h"

#include "launcher/console/messages.h"

#include <sys/socket.h>

#define NO_SOCKET 77 /* as in store.py */

extern const char store_py[];

static int start(struct store *store, struct error *err)
{
    AUTO_STRV struct strv env = strv_copy(store->env);
    env_set(&env, "CUDA_VISIBLE_DEVICES", "%s", "");
    env_set(&env, "OMP_NUM_THREADS", "1");
    /* If inherited from an outer launcher, this would make torch ignore a failed bind. */
    env_unset(&env, "TORCHELASTIC_USE_AGENT_STORE");
    env_set(&env, "MASTER_PORT", "%d", store->port->number);
    env_set(&env, "GPULAUNCH_STORE_BINDS", "%s", store->binds ? "1" : "");
    struct helper_spec spec = {.name = "store",
                               .scope = SCOPE_ATTEMPT,
                               .python = store->python,
                               .source = store_py,
                               .env = env.items,
                               .socket = store->port->socket};
    return helper_start(&store->helper, &spec, err);
}

int store_start(struct store *store, const char *python, char *const *env, struct port *port,
                struct error *err)
{
    *store = (struct store){.python = python, .env = env, .port = port};
    return start(store, err);
}

void store_watch(struct store *store)
{
    if (!store->helper.inbox || store->helper.child.running)
        return;
    json_decref(helper_next(&store->helper));
    AUTO_FREE char *how = helper_describe_end(&store->helper);
    int status = store->helper.child.status;
    helper_close(&store->helper);
    if (status_exit_code(status) == NO_SOCKET && !store->binds) {
        store->binds = true;
        /* Stop listening, so that torch can bind the port. */
        shutdown(store->port->socket, SHUT_RD);
        if (start(store, &(struct error){0}) == 0)
            return;
    }
    say_warning(
        "PyTorch's store %s\nthe job continues unless a rank needs it to form a process group",
        how);
    helper_close(&store->helper);
    store->gone = true;
    store->death = WIFSIGNALED(status) ? status_describe(status) : NULL;
}

void store_close(struct store *store)
{
    free_at(&store->death);
    helper_close(&store->helper);
}
