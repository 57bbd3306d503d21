#include "launcher/ranks/plan.h"

#include "base/abstract_socket.h"
#include "base/file.h"
#include "base/host.h"
#include "base/secret.h"
#include "base/spawn.h"
#include "launcher/process/tmpdir.h"

#define SHELLS "bash sh zsh"
#define INTERACTIVE_SHELLS SHELLS " dash ksh fish csh tcsh"

#define FIRST_LINES 65536 /* bytes of a script that are read to learn its language */
#define SECONDS_TO_FIND_TORCH 30

/* The interpreter */

static int exit_code_for(int cause)
{
    return cause == ENOENT || cause == ENOTDIR ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

static char *find_on_path(const struct config *config, const char *name)
{
    return path_find_program(name, env_get(config->env, "PATH"));
}

static char *python_in(const char *prefix)
{
    if (!has_text(prefix))
        return NULL;
    AUTO_FREE char *bin = xformat("%s/bin", prefix);
    char *path = path_find_program("python", bin);
    if (path)
        return path;
    return path_find_program("python3", bin);
}

/* A virtual environment can also get torch from the system's or the user's packages, or through a
 * .pth file. Only its Python knows. This blocks, as looking up files does at this stage. */
static bool finds_torch(const char *python, char *const *env)
{
    const char *argv[] = {python, "-c",
                          "import os, sys; sys.path[:] = filter(None, sys.path); "
                          "import importlib.util as util; "
                          "util.find_spec('torch').origin and os._exit(77)",
                          NULL};
    struct spawn spawn = {python, (char **)argv, env, .fds = {SPAWN_NULL, SPAWN_NULL, SPAWN_NULL}};
    struct child child;
    double deadline = clock_now() + SECONDS_TO_FIND_TORCH;
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, the exit code would be lost */
    if (spawn_child(&spawn, &child, &(struct error){0}) < 0)
        return false;
    for (; waitpid(child.pid, &child.status, WNOHANG) == 0; poll(NULL, 0, 1))
        if (clock_now() > deadline)
            kill(child.pid, SIGKILL);
    child_release(&child);
    return status_exit_code(child.status) == 77;
}

/* Returns the folder of a file, with its links resolved, or NULL. */
static char *real_folder(const char *path)
{
    AUTO_FREE char *folder = path_folder(path);
    return realpath(folder, NULL);
}

/* Returns the Python of the environment that holds `program`, if that environment has torch. */
static char *python_beside(const char *program, char *const *env)
{
    AUTO_FREE char *bin = real_folder(program);
    if (!is_one_of(bin, "*/bin"))
        return NULL;
    AUTO_FREE char *prefix = path_folder(bin);
    AUTO_FREE char *marker = xformat("%s/pyvenv.cfg", prefix);
    AUTO_STRV struct strv torch = file_glob(prefix, "lib*/python3*/*-packages/torch");
    char *python = python_in(prefix);
    if (python && !torch.count && (access(marker, F_OK) < 0 || !finds_torch(python, env)))
        free_at(&python);
    return python;
}

/* Returns the Python of the active environment, or else the one on PATH. With both a virtual and a
 * conda environment active, the one that was activated last is first in PATH. */
static char *active_python(const struct config *config)
{
    const char *venv = or_empty(env_get(config->env, "VIRTUAL_ENV"));
    const char *conda = or_empty(env_get(config->env, "CONDA_PREFIX"));
    const char *search = or_empty(env_get(config->env, "PATH"));
    AUTO_FREE char *venv_bin = xformat("%s/bin", venv);
    AUTO_FREE char *conda_bin = xformat("%s/bin", conda);
    const char *conda_at = strstr(search, conda_bin);
    char *python = conda_at && strstr(search, venv_bin) > conda_at ? python_in(conda) : NULL;
    if (!python)
        python = python_in(venv);
    if (!python)
        python = python_in(conda);
    if (!python)
        python = find_on_path(config, "python3");
    if (!python)
        python = find_on_path(config, "python");
    return python;
}

/* Whether PATH has the folder of `program` before that of `other`, or lacks only the latter. */
static bool comes_first(const struct config *config, const char *program, const char *other)
{
    AUTO_STRV struct strv folders = strv_split(env_get(config->env, "PATH"), ":");
    AUTO_FREE char *ours = real_folder(program);
    AUTO_FREE char *theirs = real_folder(other);
    FOR_EACH (folder, folders) {
        AUTO_FREE char *real = realpath(*folder, NULL);
        if (real && (same_text(real, ours) || same_text(real, theirs)))
            return !same_text(real, theirs);
    }
    return false;
}

/* As under torchrun, the Python beside gpulaunch wins. It does not if PATH has gpulaunch only after
 * `active`: the user activated that environment for training, and it has no gpulaunch. */
static char *own_python(const struct config *config, const char *active)
{
    if (strchr(config->invoked_as, '/'))
        return python_beside(config->invoked_as, config->env);
    AUTO_FREE char *found = find_on_path(config, config->invoked_as);
    AUTO_FREE char *real = realpath(or_empty(found), NULL);
    if (!real || (active && !comes_first(config, real, active)))
        return NULL;
    /* Every Python finds a torch in PYTHONPATH, also that of pipx's environment for gpulaunch. */
    AUTO_STRV struct strv env = strv_copy(config->env);
    env_unset(&env, "PYTHONPATH");
    return python_beside(real, env.items);
}

/* In this order: --python; PYTHON_EXEC; the one beside gpulaunch, if that environment has torch;
 * the active environment's; the one on PATH. */
static char *find_python(const struct config *config, struct error *err)
{
    const char *name = text_or(config->python, env_get(config->env, "PYTHON_EXEC"));
    if (has_text(name)) {
        char *path = find_on_path(config, name);
        int cause = errno;
        if (!path && !(path = python_in(name)))
            error_set(err, exit_code_for(cause),
                      "%s '%s': %s; give the path of a Python interpreter",
                      config->python ? "--python" : "PYTHON_EXEC", name, strerror(cause));
        return path;
    }
    AUTO_FREE char *active = active_python(config);
    char *own = own_python(config, active);
    if (own)
        return own;
    if (!active)
        error_set(
            err, EXIT_NOT_FOUND,
            "there is no python3 or python on PATH; activate your environment, or give --python");
    return copy_or_null(active);
}

/* The script or program */

bool program_starts_ranks(const struct strv *command)
{
    const char *name = path_name(command->items[0]);
    char **word = command->items + 1;
    if (starts_with(name, "python") && *word) {
        while (**word == '-' && word[1]) /* Python's own options come before its module */
            word++;
        name = *word;
    }
    return is_one_of(name, "torchrun accelerate deepspeed mpirun mpiexec horovodrun "
                           "torch.distributed.run torch.distributed.launch");
}

bool program_is_interactive(const struct config *config)
{
    char **words = config->command.items;
    if (!config->exec || !*words)
        return false;
    bool is_python = is_one_of(path_name(*words), "python* ipython*");
    if (!is_python && !is_one_of(path_name(*words), INTERACTIVE_SHELLS))
        return false;
    while (*++words)
        if (**words != '-' || is_one_of(*words, is_python ? "-c* -m*" : "-c*"))
            return false;
    return true;
}

bool program_is_interactive_shell(const struct config *config)
{
    return program_is_interactive(config) &&
           is_one_of(path_name(config->command.items[0]), INTERACTIVE_SHELLS);
}

/* If another launcher ran as our rank, it would start all of its ranks once for each GPU. */
static char *exec_advice(const struct config *config, const char *shell)
{
    AUTO_STRV struct strv words = strv_split("gpulaunch exec", " ");
    FOR_EACH (typed, config->typed_options) {
        const struct option_spec *spec = &option_specs[option_find(*typed)];
        if (!option_applies(spec, COMMAND_EXEC))
            continue;
        if (option_needs_value(spec))
            strv_take(&words, copy_until(*typed, "="));
        strv_add(&words, option_needs_value(spec) ? strchr(*typed, '=') + 1 : *typed);
    }
    if (shell)
        strv_add(&words, shell);
    strv_add_all(&words, config->command.items);
    AUTO_FREE char *command = strv_command(&words);
    return xformat("for a shell script or another launcher, use gpulaunch exec, which starts it "
                   "only once:\n%.1000s",
                   command);
}

#define WAIT_ADVICE "write the time limit after an equals sign, as in --wait=10m"

/* As in `--wait 10m train.py`, where 10m is taken as the script. */
static bool is_limit_of_wait(const struct config *config)
{
    return config->sharing.wait > 0 && parse_duration(config->command.items[0], &(double){0});
}

static char *script_advice(const struct config *config, const char *script)
{
    char *hint = hint_for(script, NULL);
    if (hint)
        return hint;
    if (is_limit_of_wait(config))
        return xstrdup(WAIT_ADVICE);
    if (is_one_of(path_name(script), SHELLS) || program_starts_ranks(&config->command))
        return exec_advice(config, NULL);
    AUTO_FREE char *on_path = find_on_path(config, script);
    if (on_path && starts_with(path_name(script), "python"))
        return xstrdup("leave it out: gpulaunch starts Python itself");
    if (on_path)
        return xstrdup("for a program that is one rank, add --no-python; for one that starts its "
                       "own ranks, use gpulaunch exec");
    if (strpbrk(script, "./"))
        return xstrdup("check the path; for a module, add -m");
    return xstrdup("for a module, add -m; gpulaunch --help lists the commands");
}

static bool is_regular_file(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

/* pip writes Python scripts that begin with #!/bin/sh. Their next line is a Python string. */
static bool is_shell_script(const char *script, const char *content)
{
    AUTO_STRV struct strv lines = strv_split(content, "\r\n");
    char **code = lines.items;
    while (starts_with(*code, "#"))
        code++;
    if (!*code || strchr("'\"", **code))
        return false;
    const char *interpreter = after_prefix(lines.items[0], "#!");
    if (!interpreter)
        return is_one_of(script, "*.sh *.bash *.sbatch *.slurm");
    AUTO_STRV struct strv words = strv_split(interpreter, " \t");
    FOR_EACH (word, words)
        if (is_one_of(path_name(*word), SHELLS))
            return true;
    return false;
}

static int check_script(const struct config *config, struct error *err)
{
    const char *script = config->command.items[0];
    AUTO_FREE char *content = NULL;
    AUTO_FREE char *advice = NULL;
    if (!is_one_of(script, "*.py") && is_regular_file(script))
        content = file_read_start(script, FIRST_LINES);
    if (is_shell_script(script, content))
        advice = exec_advice(config, "bash");
    /* The name matters too, since Python can run a program that has a zip archive at its end. */
    else if (starts_with(content, "\177ELF") && is_one_of(path_name(script), SHELLS " python*"))
        advice = script_advice(config, script);
    if (advice)
        return FAIL(err, EXIT_USAGE, "'%s' is not a Python script; %s", script, advice);
    /* "-" is standard input, and "$" may begin a macro. */
    if (same_text(script, "-") || strchr(script, '$'))
        return 0;
    /* Python also runs a path inside a zip file. */
    if (access(script, R_OK) == 0 || errno == ENOTDIR)
        return 0;
    int cause = errno;
    int meant = command_guess(script);
    if (meant >= 0 && command_find(script) < 0)
        return FAIL(err, EXIT_NOT_FOUND,
                    "there is no command or script '%s'; did you mean gpulaunch %s?", script,
                    command_specs[meant].name);
    AUTO_FREE char *folder = getcwd(NULL, 0);
    advice = script_advice(config, script);
    return FAIL(err, exit_code_for(cause), "cannot open the script '%s' from %s: %s; %s", script,
                text_or(folder, "a deleted folder"), strerror(cause), advice);
}

char *program_explain(const char *path, int cause, bool exists)
{
    const char *advice = "check the name and PATH";
    bool exists_but_not_found = cause == ENOENT && exists;
    if (cause == EMFILE)
        advice = "see ulimit -n";
    else if (exists_but_not_found && strchr(path, '/'))
        advice = "the interpreter on its #! line is missing, or the file has Windows line endings";
    else if (exists && is_one_of(path, "*.py"))
        advice = "write python before its name";
    else if (exists && is_one_of(path, "*.sh"))
        advice = "write bash before its name";
    else if (cause == EACCES)
        advice = "make it executable with chmod +x";
    else if (cause == ENOEXEC)
        advice = "a script needs a #! line, and a program must be built for this machine";
    else if (exists_but_not_found)
        advice = "for a program in this folder, write ./ before its name";
    return xformat("cannot run '%s': %s; %s", path, strerror(cause), advice);
}

char *program_find(const struct config *config, struct error *err)
{
    if (config->program == PROGRAM_SCRIPT && check_script(config, err) < 0)
        return NULL;
    if (config->program != PROGRAM_NATIVE)
        return find_python(config, err);
    const char *name = config->command.items[0];
    char *path = find_on_path(config, name);
    if (path)
        return path;
    int cause = errno;
    AUTO_FREE char *why = program_explain(name, cause, access(name, F_OK) == 0);
    if (is_limit_of_wait(config))
        error_set(err, exit_code_for(cause), "cannot run '%s'; " WAIT_ADVICE, name);
    else
        error_set(err, exit_code_for(cause), "%s", why);
    return NULL;
}

int64_t program_checksum(const struct config *config)
{
    const char *script = config->command.items[0];
    /* Reading a pipe would take the script away from the ranks. */
    if (config->program != PROGRAM_SCRIPT || !is_regular_file(script))
        return 0;
    /* A copy with Windows line endings is the same script. */
    AUTO_FREE char *content = file_read("%s", script);
    AUTO_STRV struct strv parts = strv_split(content, "\r");
    AUTO_FREE char *text = strv_join(&parts, "");
    return *text ? text_checksum(text) : 0;
}

char *program_identify(const char *python)
{
    AUTO_FREE char *folder = path_folder(python);
    AUTO_FREE char *resolved = real_folder(python);
    AUTO_FREE char *real = path_behind_links(python);
    return xformat("%s in %s", path_name(real), text_or(resolved, folder));
}

int program_find_python_to_check(const struct config *config, char **python, char **why_none,
                                 struct error *err)
{
    if (config->no_python || (*python = find_python(config, err)))
        return 0;
    *why_none = xstrdup(err->text);
    if (config->python)
        return -1;
    return 0;
}

/* The dynamic loader searches for a name without a slash. */
static int check_library(const char *option, const char *path, struct error *err)
{
    if (path && strchr(path, '/') && access(path, R_OK) < 0)
        return FAIL(err, EXIT_USAGE, "%s '%s': %s; give the path of the library's file", option,
                    path, strerror(errno));
    return 0;
}

int program_check_libraries(const struct check_config *config, struct error *err)
{
    if (check_library("--nccl-lib", config->nccl_lib, err) < 0)
        return -1;
    return check_library("--cudart-lib", config->cudart_lib, err);
}

/* Each rank's arguments and variables */

char *plan_substitute(const char *template, const struct strv *values)
{
    struct text result = {0};
    while (*template) {
        bool braced = starts_with(template, "${");
        const char *start = template + 1 + braced;
        size_t length = *template == '$' ? strspn(start, LETTERS DIGITS "_") : 0;
        AUTO_FREE char *name = xstrndup(start, length);
        const char *value = env_get(values->items, name);
        if (value && (!braced || start[length] == '}')) {
            text_printf(&result, "%s", value);
            template = start + length + braced;
        } else {
            template += starts_with(template, "$$");
            text_add(&result, template++, 1);
        }
    }
    return text_take(&result);
}

static void add_default(struct strv *variables, const struct config *config, const char *name,
                        const char *value)
{
    if (!env_get(config->env, name))
        strv_addf(variables, "%s=%s", name, value);
}

struct strv plan_job_variables(const struct config *config, const struct allocation *allocation,
                               const char *job_id)
{
    struct strv variables = {0};
    /* Every rank sees all of the job's GPUs, since scripts call set_device(LOCAL_RANK). Only in
     * this order do CUDA's numbers match those of nvidia-smi. */
    if (allocation->chosen) {
        AUTO_FREE char *visible = visible_value(&allocation->visible);
        strv_add(&variables, "CUDA_DEVICE_ORDER=PCI_BUS_ID");
        strv_addf(&variables, "CUDA_VISIBLE_DEVICES=%s", visible);
    }
    if (config->nccl_ifname)
        strv_addf(&variables, "NCCL_SOCKET_IFNAME=%s", config->nccl_ifname);
    if (config->nccl_debug)
        strv_addf(&variables, "NCCL_DEBUG=%s", config->nccl_debug);
    if (!config->exec)
        add_default(&variables, config, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    else if (config->sharing.detach) /* otherwise `logs -f` would show output late */
        add_default(&variables, config, "PYTHONUNBUFFERED", "1");
    if (allocation->ranks > 1)
        add_default(&variables, config, "OMP_NUM_THREADS", "1");
    if (config->nccl_timeout > 0) /* DeepSpeed takes whole minutes */
        add_default(&variables, config, "DEEPSPEED_TIMEOUT",
                    make_label("%.0f", ceil(config->nccl_timeout / 60)).text);
    strv_addf(&variables, "GPULAUNCH_JOB_ID=%s", job_id);
    strv_addf(&variables, "GPULAUNCH_JOB_PLACE=%s", host_namespace_id(0).text);
    return variables;
}

/* The entries of the ranks' CUDA_VISIBLE_DEVICES, or their numbers where it is unset. */
static struct strv visible_entries(const struct config *config, const struct allocation *allocation)
{
    const char *list = env_get(config->env, "CUDA_VISIBLE_DEVICES");
    AUTO_FREE char *chosen = NULL;
    if (allocation->chosen)
        list = chosen = visible_value(&allocation->visible);
    struct strv entries = strv_split(list, ", ");
    for (int rank = 0; !list && rank < allocation->ranks; rank++)
        strv_addf(&entries, "%d", rank);
    return entries;
}

int plan_check(const struct config *config, const struct allocation *allocation, struct error *err)
{
    AUTO_STRV struct strv safe = secret_hide_in_words(config->restart_args.items);
    AUTO_FREE char *added = strv_command(&safe);
    if (config->dry_run && *added)
        say("from the second attempt on, each command ends with %s", added);
    AUTO_STRV struct strv entries = visible_entries(config, allocation);
    if (config->virtual_local_rank && entries.count < (size_t)allocation->ranks)
        return FAIL(err, EXIT_USAGE,
                    "--virtual-local-rank needs a GPU for each of the %d ranks, but the job has "
                    "%zu; lower --nproc-per-node",
                    allocation->ranks, entries.count);
    return 0;
}

char *plan_prefix(const struct plan *plan, int local_rank)
{
    AUTO_STRV struct strv macros = {0};
    strv_addf(&macros, "role_name=%s", plan->config->role);
    strv_addf(&macros, "rank=%d", plan->membership.first_rank + local_rank);
    strv_addf(&macros, "local_rank=%d", local_rank);
    strv_addf(&macros, "hostname=%s", host_name());
    return plan_substitute(plan->config->output.prefix, &macros);
}

char *plan_error_file(const struct plan *plan, int local_rank)
{
    if (!plan->error_dir)
        return xstrdup("");
    return xformat("%s/%d/error.json", plan->error_dir, local_rank);
}

static struct strv rank_command(const struct plan *plan, int local_rank)
{
    const struct config *config = plan->config;
    char **word = config->command.items;
    if (config->exec)
        return strv_copy(word);
    AUTO_STRV struct strv macros = {0};
    strv_addf(&macros, "local_rank=%d", local_rank);
    struct strv argv = {0};
    if (config->program == PROGRAM_NATIVE) {
        strv_add(&argv, *word);
    } else {
        strv_add(&argv, plan->program);
        strv_add(&argv, "-u");
        if (config->program == PROGRAM_MODULE)
            strv_add(&argv, "-m");
        strv_take(&argv, plan_substitute(*word, &macros));
    }
    if (config->local_rank_option)
        strv_addf(&argv, "%s=%d", config->local_rank_option,
                  config->virtual_local_rank ? 0 : local_rank);
    while (*++word)
        strv_take(&argv, plan_substitute(*word, &macros));
    /* The endpoint counts the rounds, so all nodes agree, also one that has only just joined. */
    if (plan->membership.round > 1)
        FOR_EACH (added, config->restart_args)
            strv_take(&argv, plan_substitute(*added, &macros));
    return argv;
}

struct rank_spec plan_rank(const struct plan *plan, int local_rank)
{
    const struct config *config = plan->config;
    AUTO_FREE char *error_file = plan_error_file(plan, local_rank);
    AUTO_STRV struct strv shared = plan_job_variables(config, plan->allocation, plan->job_id);
    struct strv variables = {0};
    const struct membership *member = &plan->membership;
    if (!config->exec) {
        int rank = member->first_rank + local_rank;
        strv_addf(&variables, "RANK=%d", rank);
        strv_addf(&variables, "WORLD_SIZE=%d", member->world_size);
        strv_addf(&variables, "LOCAL_RANK=%d", local_rank);
        strv_addf(&variables, "LOCAL_WORLD_SIZE=%d", member->local_ranks);
        strv_addf(&variables, "GROUP_RANK=%d", member->node_rank);
        strv_addf(&variables, "GROUP_WORLD_SIZE=%d", member->nodes);
        strv_addf(&variables, "ROLE_RANK=%d", rank);
        strv_addf(&variables, "ROLE_WORLD_SIZE=%d", member->world_size);
        strv_addf(&variables, "MASTER_ADDR=%s", member->master_addr);
        strv_addf(&variables, "MASTER_PORT=%d", member->master_port);
    }
    env_merge(&variables, &shared);
    if (!config->exec) {
        strv_addf(&variables, "TORCHELASTIC_RUN_ID=%s", plan->run_id);
        strv_addf(&variables, "TORCHELASTIC_RESTART_COUNT=%d", member->restarts);
        strv_addf(&variables, "TORCHELASTIC_MAX_RESTARTS=%d", plan->max_restarts);
        strv_addf(&variables, "ROLE_NAME=%s", config->role);
        if (plan->timer_file)
            strv_addf(&variables, "TORCHELASTIC_TIMER_FILE=%s", plan->timer_file);
        strv_addf(&variables, "TORCHELASTIC_USE_AGENT_STORE=%s",
                  config->program == PROGRAM_NATIVE ? "False" : "True");
        strv_addf(&variables, "TORCHELASTIC_SIGNALS_TO_HANDLE=%s", config->signal_list);
        strv_addf(&variables, "TORCHELASTIC_ERROR_FILE=%s", error_file);
    }

    AUTO_FREE char *heartbeat =
        plan->tmpdir ? tmpdir_heartbeat_file(plan->tmpdir, local_rank) : NULL;
    strv_addf(&variables, "GPULAUNCH_HEARTBEAT_FILE=%s", text_or(heartbeat, "/dev/null"));
    if (plan->hook_folder) {
        /* sitecustomize.py gives the script its value back. An empty entry would put the current
         * folder on sys.path, so the end of our entry tells an empty value from none. */
        const char *path = env_get(config->env, "PYTHONPATH");
        if (has_text(path))
            strv_addf(&variables, "PYTHONPATH=%s:%s", plan->hook_folder, path);
        else
            strv_addf(&variables, "PYTHONPATH=%s%s", plan->hook_folder, path ? "/" : "/.");
        /* The port and the error file let the hook tell our variables from those of a torchrun that
         * runs inside the job. */
        strv_addf(&variables, "GPULAUNCH_HOOK=" ABSTRACT_PREFIX "%s %d %g %.3f %d %s",
                  plan->hook_address, local_rank, heartbeat_interval(&config->limits),
                  config->nccl_timeout, member->master_port, config->exec ? "none" : error_file);
        if (plan->hold_address)
            strv_addf(&variables, "GPULAUNCH_HOOK_HOLD=" ABSTRACT_PREFIX "%s", plan->hold_address);
        if (config->restart_on_fault)
            strv_add(&variables, "GPULAUNCH_HOOK_EXITS=1");
    }

    if (config->virtual_local_rank) {
        AUTO_STRV struct strv entries = visible_entries(config, plan->allocation);
        env_set(&variables, "LOCAL_RANK", "0");
        env_set(&variables, "CUDA_VISIBLE_DEVICES", "%s", entries.items[local_rank]);
    }
    return (struct rank_spec){rank_command(plan, local_rank), variables};
}

void rank_spec_free(struct rank_spec *spec)
{
    strv_free(&spec->argv);
    strv_free(&spec->variables);
}
