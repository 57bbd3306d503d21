#include "launcher/config/options.h"
#include "launcher/ranks/plan.h"
#include "tests/unit/unit.h"

/* "name=value ... : command", or "!" and the error. */
static char *parse(const char *line, const char *variables)
{
    AUTO_STRV struct strv args = strv_split(line, " ");
    AUTO_STRV struct strv env = strv_split(variables, " ");
    AUTO_OPTIONS struct options options = {0};
    AUTO_CONFIG struct config config = {0};
    struct error err;
    if (options_parse(&options, COMMAND_RUN, args.items, env.items, &err) < 0 ||
        config_read(&config, &options, "gpulaunch", env.items, &err) < 0) {
        ck_assert_int_eq(err.exit_code, EXIT_USAGE);
        return xformat("!%s", err.text);
    }
    struct text text = {0};
    for (int id = 0; id < OPTION_COUNT; id++)
        if (options.values[id])
            text_printf(&text, "%s=%s ", option_specs[id].name, options.values[id]);
    AUTO_FREE char *command = strv_command(&config.command);
    text_printf(&text, ": %s", command);
    return text_take(&text);
}

static const char *const lines[][3] = {
    {"--gpus 1,2 s.py --gpus 3 -h", "", "gpus=1,2 : s.py --gpus 3 -h"},
    {"--gpus 1, 2, 3 s.py 4", "", "gpus=1, 2, 3 : s.py 4"},
    {"--gpus 1 -m gpu0 x", "", "gpus=1 module= : gpu0 x"},
    {"--nproc_per_node=2 --nproc 3 s", "", "nproc-per-node=3 : s"},
    {"--stand --master_p 1 s", "", "standalone= master-port=1 : s"},
    {"s -- a", "", ": s a"},
    {"s a -- b", "", ": s a -- b"},
    {"-- s -- a", "", ": s -- a"},
    {"-m -- pkg", "", "module= : pkg"},
    {"s",
     "GPULAUNCH_GPUS=1 PET_NPROC_PER_NODE=2 PET_STANDALONE= GPULAUNCH_STRICT=0 GPULAUNCH_QUIET=",
     "gpus=1 nproc-per-node=2 standalone= : s"},
    {"--gpus 0 s", "GPULAUNCH_GPUS=1 GPULAUNCH_VERSION=3", "gpus=0 : s"},
    {"--master 1 s", "", "!'--master' is ambiguous"},
    {"--gpu 1 s", "", "!unknown option '--gpu'; did you mean --gpus?"},
    {"-gpus 1 s", "", "!unknown option '-gpus'; did you mean --gpus?"},
    {"--num_gpus=4 s", "", "!unknown option '--num_gpus=4'; for 4 idle GPUs, write --gpus auto:4"},
    {"--ngpu 1 s", "", "!unknown option '--ngpu'; for 1 idle GPU, write --gpus auto:1"},
    {"-n 3 s", "", "!unknown option '-n'; for 3 idle GPUs, write --gpus auto:3"},
    {"-np 4 s", "", "!unknown option '-np'; for 4 idle GPUs, write --gpus auto:4"},
    {"-n8 s", "", "!unknown option '-n8'; for 8 idle GPUs, write --gpus auto:8"},
    {"--standalone=1 s", "", "!--standalone is a switch"},
    {"--gpus --strict s", "", "!--gpus needs a value"},
    {"--nproc_per_node= s", "", "!--nproc-per-node '': "},
    {"--nproc-per-node -1 s", "", "!--nproc-per-node '-1': "},
    {"--master_port 66660 s", "", "!--master-port '66660': "},
    {"--min-busbw 100Gb/s s", "", "!--min-busbw '100Gb/s': "},
    {"--nccl-debug loud s", "", "!--nccl-debug 'loud': give VERSION, WARN, INFO, ABORT or TRACE"},
    {"-m --no-python s", "", "!--no-python: "},
    {"s", "GPULAUNCH_LINGER=soon", "!GPULAUNCH_LINGER='soon': "},
    {"s", "GPULAUNCH_STRICT=maybe", "!GPULAUNCH_STRICT='maybe'"},
};

TABLE_TEST(command_line, lines)
{
    AUTO_FREE char *got = parse(lines[_i][0], lines[_i][1]);
    const char *wanted = lines[_i][2];
    ck_assert_msg(*wanted == '!' ? starts_with(got, wanted) : strcmp(got, wanted) == 0,
                  "'%s' gave %s", lines[_i][0], got);
}

TEST(what_follows_the_script_is_never_ours)
{
    static const char *const pieces[] = {" --gpus", " --strict", " -m", " --", " -h", " 1",
                                         "=",       " --nproc",  " x",  " -",  "\xff"};
    FOR_SEEDS (3000) {
        AUTO_FREE char *noise = random_text(pieces, COUNT_OF(pieces), 6);
        AUTO_FREE char *after = xformat("--quiet s.py a %s", noise);
        AUTO_FREE char *got = parse(after, "");
        ck_assert_msg(starts_with(got, "quiet= : s.py a"), "seed %u gave %s", seed, got);
        AUTO_FREE char *alone = parse(noise, "");
        ck_assert_msg(*alone == '!' || strstr(alone, ": "), "seed %u", seed);
    }
}

/* NULL if the word gets no hint. */
static const char *const hints[][2] = {
    {"doctor", "did you mean gpulaunch check?"},
    {"stacs", "did you mean gpulaunch stacks?"},
    {"stop", "a gpulaunch command must be the first word"},
    {"stop\r", "the name contains a carriage return"},
    {" --gpus", "the name begins with a blank"},
    {"\xe2\x80\x94gpus", "it begins with a typographic dash"},
    {"--tail", "for the last lines"},
    {"--detatch", "did you mean --detach?"},
    {"train.py", NULL},
    {"pss", NULL},
    {"--learning-rate", NULL},
};

TABLE_TEST(hint, hints)
{
    AUTO_FREE char *got = hint_for(hints[_i][0], NULL);
    ck_assert_msg(hints[_i][1] ? starts_with(got, hints[_i][1]) : !got, "got %s", or_empty(got));
}

/* Each option and how its error continues. */
static const char *const ranges[][2] = {
    {"--max-restarts=-1", "give a whole number from 0 to 2147483646"},
    {"--check-timeout=0", "give a timeout above 0"},
    {"--nccl-timeout=0.0001", "every collective would time out"},
    {"--numa-binding=core", "give node, socket, exclusive or core-complex"},
    {"--min-free=0G", "give a size with its unit"},
    {"--tee=0:4", "give 0 (none), 1 (stdout)"},
    {"--local-addr=[::1", "write HOST, HOST:PORT or [IPV6]:PORT"},
};

TABLE_TEST(a_row_refuses_what_is_outside_its_range, ranges)
{
    AUTO_FREE char *got = parse(ranges[_i][0], "");
    ck_assert_msg(starts_with(after_prefix(strstr(got, "': "), "': "), ranges[_i][1]), "%s", got);
}

TEST(no_option_of_ours_hides_an_abbreviation_of_torchruns)
{
    for (int ours = 0; ours < OPTION_COUNT; ours++)
        for (int theirs = 0; theirs < OPTION_COUNT; theirs++)
            if (!(option_specs[ours].flags & TORCHRUN) && (option_specs[theirs].flags & TORCHRUN))
                ck_assert(!starts_with(option_specs[theirs].name, option_specs[ours].name));
}

static const char *const templates[][2] = {
    {"${local_rank}", "3"},
    {"a$local_rank.b", "a3.b"},
    {"$$local_rank", "$local_rank"},
    {"$$$local_rank", "$3"},
    {"$local_ranks ${x} $ ${local_rank", "$local_ranks ${x} $ ${local_rank"},
    {"$", "$"},
    {"${", "${"},
};

TABLE_TEST(macro, templates)
{
    AUTO_STRV struct strv values = strv_split("local_rank=3", " ");
    AUTO_FREE char *got = plan_substitute(templates[_i][0], &values);
    ck_assert_str_eq(got, templates[_i][1]);
}

/* If each character began a search for a macro's name, this would exceed the time limit. */
TEST(a_long_argument_is_copied_in_linear_time)
{
    enum { LENGTH = 400000 };
    AUTO_FREE char *word = memset(xcalloc(LENGTH + 1, 1), 'a', LENGTH);
    AUTO_FREE char *got = plan_substitute(word, &(struct strv){0});
    ck_assert(same_text(got, word));
}

static const struct {
    const char *line;
    double wait_for_gpus, dial_timeout;
} waits[] = {
    {"--rdzv-backend=c10d --wait=1h", 3600, 4200},
    {"--rdzv-backend=c10d --wait=1h --rdzv-conf=join_timeout=5", 0, 5},
    {"--rdzv-backend=c10d --wait=1h --rdzv-conf=read_timeout=7", 0, 7},
    {"--rdzv-backend=c10d", 0, 600},
    {"--wait=1h", 0, 900},
};

TABLE_TEST(only_c10d_adds_the_wait_for_gpus_to_its_default_timeouts, waits)
{
    AUTO_STRV struct strv args = strv_split(waits[_i].line, " ");
    strv_add(&args, "--nnodes=2");
    AUTO_OPTIONS struct options options = {0};
    AUTO_CONFIG struct config config = {0};
    struct error err;
    char *const env[] = {NULL};
    ck_assert_int_eq(options_parse(&options, COMMAND_RUN, args.items, env, &err), 0);
    ck_assert_int_eq(config_read(&config, &options, "gpulaunch", env, &err), 0);
    ck_assert(config.meeting.rdzv.wait_for_gpus == waits[_i].wait_for_gpus);
    ck_assert(config.meeting.rdzv.dial_timeout == waits[_i].dial_timeout);
}
