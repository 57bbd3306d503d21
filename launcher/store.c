#include "launcher/store.h"

#include "base/strv.h"
#include "launcher/console.h"
#include "launcher/scripts.h"

#include <sys/socket.h>
#include <sys/wait.h>

#define MOST_RESTARTS 3
#define NO_SOCKET 77 /* as in store.py */

static int start(struct store *store, struct error *err)
{
    AUTO_STRV struct strv env = strv_copy(store->spec.env);
    env_set(&env, "CUDA_VISIBLE_DEVICES", "%s", "");
    env_set(&env, "OMP_NUM_THREADS", "1");
    /* Inherited from an outer launcher, this would make a failed bind pass in silence. */
    env_unset(&env, "TORCHELASTIC_USE_AGENT_STORE");
    env_set(&env, "MASTER_PORT", "%d", store->port->number);
    env_set(&env, "GPULAUNCH_STORE_BINDS", "%s", store->binds ? "1" : "");
    struct helper_spec spec = store->spec;
    spec.env = env.items;
    return helper_start(&store->helper, &spec, err);
}

int store_start(struct store *store, const char *python, char *const *env, struct port *port,
                struct error *err)
{
    *store = (struct store){
        .spec = {.name = "store",
                 .python = python,
                 .source = store_py,
                 .env = env,
                 .socket = port->socket},
        .port = port,
    };
    return start(store, err);
}

void store_watch(struct store *store)
{
    if (!store->helper.inbox || store->helper.child.running)
        return;
    json_decref(helper_next(&store->helper));
    AUTO_FREE char *how = helper_describe_end(&store->helper);
    bool killed = WIFSIGNALED(store->helper.child.status);
    bool lost_socket = status_exit_code(store->helper.child.status) == NO_SOCKET && !store->binds;
    helper_close(&store->helper);
    struct error err;
    if (lost_socket) {
        store->binds = true;
        shutdown(store->port->socket,
                 SHUT_RD); /* stops listening, so that torch can bind the port */
        if (start(store, &err) == 0)
            return;
    }
    if (killed && store->restarts++ < MOST_RESTARTS && start(store, &err) == 0) {
        say_warning("PyTorch's store %s; a new one was started, but ranks that were connected will "
                    "fail if they use it again",
                    how);
        return;
    }
    say_warning(
        "PyTorch's store %s\nthe job goes on unless a rank needs it to form a process group", how);
    helper_close(&store->helper);
    store->gone = true;
}

void store_close(struct store *store)
{
    helper_close(&store->helper);
}
