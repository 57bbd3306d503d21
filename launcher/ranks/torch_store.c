#include "launcher/ranks/torch_store.h"

#include "base/file.h"

#include <sys/mman.h>
#include <sys/socket.h>

/* The exit codes of store.py. */
enum { SERVED_BY_US = 0, SERVED_WITHOUT_PING = 75, NO_TORCH = 76, NO_SOCKET = 77 };

#define SECONDS_OF_DOUBT 120 /* for which a refused connection may explain a failure */

extern const char store_py[];

static int start_helper(struct store *store, enum store_stage stage, struct error *err)
{
    struct helper_spec spec = {.name = "store",
                               .scope = SCOPE_ATTEMPT,
                               .env = store->env.items,
                               .socket = store->port->socket};
    if (stage != STORE_NATIVE) {
        spec.python = store->plan->program;
        spec.source = store_py;
    }
    store->stage = stage;
    return helper_start(&store->helper, &spec, err);
}

static int start_native(struct store *store, struct error *err)
{
    const struct membership *membership = &store->plan->membership;
    const char *why_open = membership->why_no_addresses;
    bool one_node = store->is_restricted && store->port->this_host_only;
    /* The list can be too long for the channel, and the supervisor must not wait for the helper to
     * read. The helper inherits a file instead. */
    AUTO_CLOSE int addresses = -1;
    if (store->is_restricted && !one_node) {
        AUTO_CLOSE int file = memfd_create("gpulaunch-nodes", MFD_CLOEXEC);
        if (file_write_all(file, membership->addresses, strlen(membership->addresses)) == 0)
            addresses = fcntl(file, F_DUPFD, SPAWN_FDS);
        if (addresses < 0)
            why_open = "the nodes' addresses could not be passed to it";
    }
    if (start_helper(store, STORE_NATIVE, err) < 0)
        return -1;
    say_verbose("gpulaunch serves the store itself");
    if (has_text(why_open))
        say_warning("the store serves every host, since %s", why_open);
    helper_send(&store->helper,
                json_pack("{si sb si sb}", "world_size", membership->world_size, "one_node",
                          one_node, "addresses", addresses, "clients_wait", store->clients_wait));
    return 0;
}

int store_start(struct store *store, const struct plan *plan, char *const *env,
                const struct port *port, struct error *err)
{
    *store = (struct store){.plan = plan, .env = strv_copy(env), .port = port};
    env_set(&store->env, "CUDA_VISIBLE_DEVICES", "%s", "");
    env_set(&store->env, "OMP_NUM_THREADS", "1");
    /* If inherited from an outer launcher, this would make torch ignore a failed bind. */
    env_unset(&store->env, "TORCHELASTIC_USE_AGENT_STORE");
    env_set(&store->env, "MASTER_PORT", "%d", port->number);
    env_set(&store->env, "GPULAUNCH_STORE", "%s", or_empty(plan->config->store));
    env_set(&store->env, "GPULAUNCH_STORE_BINDS", "%s", "");
    store->is_restricted = port->this_host_only || has_text(plan->membership.addresses);
    if (store->is_restricted && !interface_is_local(plan->membership.master_addr))
        store->resolver = resolver_start(plan->membership.master_addr);
    return start_helper(store, STORE_PYTHON, err);
}

/* `absent` is left as it was while the ranks ran. */
static void read_messages(struct store *store, bool ranks_run)
{
    for (json_t *message; (message = helper_next(&store->helper)); json_decref(message)) {
        json_t *absent = json_object_get(message, "absent");
        const char *refused = field_text(message, "refused");
        if (absent && ranks_run) {
            json_decref(store->absent);
            store->absent = json_incref(absent);
        } else if (field_bool(message, "doubtful")) {
            set_text(&store->doubtful, refused);
            store->doubtful_at = loop_now();
        } else if (*refused) {
            say_warning("%s", refused);
        }
    }
}

PRINTF_LIKE(2, 3) static void give_up(struct store *store, const char *format, ...)
{
    FORMAT_ARGUMENTS(how, format);
    say_warning(
        "PyTorch's store %s\nthe job continues unless a rank needs it to form a process group",
        how);
    helper_close(&store->helper);
    store->stage = STORE_GONE;
}

static void handle_exit(struct store *store)
{
    AUTO_FREE char *how = helper_describe_end(&store->helper);
    int status = store->helper.child.status;
    int code = status_exit_code(status);
    bool was_choosing = store->stage == STORE_PYTHON;
    bool is_ours = (code == SERVED_BY_US || code == SERVED_WITHOUT_PING) &&
                   !same_text(store->plan->config->store, "torch");
    helper_close(&store->helper);
    if (code == NO_TORCH && store->stage != STORE_NATIVE) {
        store->stage = STORE_NOT_FOUND;
    } else if (is_ours && was_choosing) {
        store->stage = STORE_CHOSEN;
        store->clients_wait = code == SERVED_BY_US;
    } else if (code == NO_SOCKET && was_choosing) {
        shutdown(store->port->socket, SHUT_RD); /* so that torch can bind the port */
        env_set(&store->env, "GPULAUNCH_STORE_BINDS", "1");
        if (start_helper(store, STORE_OWN_PORT, &(struct error){0}) < 0)
            give_up(store, "%s", how);
    } else {
        give_up(store, "%s", how);
        if (WIFSIGNALED(status))
            store->death = status_describe(status);
    }
}

void store_watch(struct store *store)
{
    /* Through NAT or a Kubernetes Service, the ranks themselves seem to come from another host. */
    const struct resolved *found = resolver_result(store->resolver);
    if (found) {
        bool is_local = found->count == 0;
        FOR_ARRAY (address, found->addresses, found->count)
            is_local |= interface_is_local(address_text(address).text);
        resolver_drop(&store->resolver);
        if (!is_local) {
            store->is_restricted = false;
            port_serve_all_hosts(store->port->socket);
            say_warning("%s is not an address of this host, so the store serves other hosts too%s",
                        store->plan->membership.master_addr,
                        store->port->this_host_only ? "; a job on one node needs no --master-addr"
                                                    : "");
        }
    }

    read_messages(store, true);
    struct error err;
    if (store->helper.link && !store->helper.child.running)
        handle_exit(store);
    if (store->stage == STORE_CHOSEN && !store->resolver && start_native(store, &err) < 0)
        give_up(store, "is not there: %s", err.text);
    if (store->stage == STORE_NOT_FOUND && port_has_pending_connection(store->port))
        give_up(store, "cannot start: a rank connected, but %s has no torch; see --python",
                store->plan->program);
}

bool store_is_hosted(const struct store *store)
{
    return store->helper.child.running || store->stage == STORE_CHOSEN;
}

void store_explain_failure(struct store *store)
{
    read_messages(store, false);
    if (store->doubtful && loop_now() < store->doubtful_at + SECONDS_OF_DOUBT)
        say_warning("%s", store->doubtful);
}

void store_close(struct store *store)
{
    strv_free(&store->env);
    free_at(&store->death);
    free_at(&store->doubtful);
    json_decref(store->absent);
    resolver_drop(&store->resolver);
    helper_close(&store->helper);
}
