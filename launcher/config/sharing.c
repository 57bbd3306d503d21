/* Reads the options for sharing a machine, such as --gpus auto, --wait and --detach. */
#include "base/parse.h"
#include "launcher/config/option_values.h"

#define LONGEST_NAME 100

static bool is_from_variable(const struct reader *reader, enum option_id id)
{
    return value_given(reader, id) && *reader->options->sources[id] != '-';
}

static void read_auto(struct config *config, struct reader *reader)
{
    const char *list = "";
    value_word(reader, OPT_GPUS, &list);
    if (strncasecmp(list, "auto", strlen("auto")) != 0)
        return;
    const char *count = list + strlen("auto");
    count += strspn(count, ":= ");
    if (reader->options->command == COMMAND_CLEAN && is_from_variable(reader, OPT_GPUS))
        config->gpus = NULL; /* a default that is meant for launches */
    else if (reader->options->command == COMMAND_CLEAN)
        value_reject(reader, OPT_GPUS, "name the GPUs to clean, or leave the option out for all");
    else if (strcasecmp(list, "auto") == 0)
        config->sharing.auto_count = 1;
    else if (!parse_int(count, 1, MAX_LOCAL_RANKS, &config->sharing.auto_count))
        value_reject(reader, OPT_GPUS, "write auto for one idle GPU, or auto:N for N of them");
}

static void read_wait(struct sharing_config *sharing, struct reader *reader)
{
    const char *text = NULL;
    bool on = value_given(reader, OPT_WAIT);
    value_word(reader, OPT_WAIT, &text);
    /* --wait=1 is a second, but GPULAUNCH_WAIT=1 turns it on. */
    bool is_duration = text && !(is_from_variable(reader, OPT_WAIT) && parse_bool(text, &on));
    sharing->wait = on ? INFINITY : -1;
    if (is_duration)
        value_duration(reader, OPT_WAIT, &sharing->wait);
}

static void read_min_free(struct sharing_config *sharing, struct reader *reader)
{
    if (!value_given(reader, OPT_MIN_FREE))
        return;
    if (!parse_size(reader->options->values[OPT_MIN_FREE], &sharing->min_free) ||
        !sharing->min_free)
        value_reject(reader, OPT_MIN_FREE, "give a size with its unit, such as 20G or 8000M");
    else if (!sharing->auto_count && sharing->wait < 0 && !is_from_variable(reader, OPT_MIN_FREE))
        say_warning("--min-free does nothing without --gpus auto or --wait");
}

static void read_max_gpus(struct sharing_config *sharing, struct reader *reader)
{
    value_int(reader, OPT_MAX_GPUS, 1, INT_MAX, &sharing->max_gpus);
    if (!sharing->max_gpus || sharing->wait >= 0)
        return;
    sharing->max_gpus = 0;
    if (!is_from_variable(reader, OPT_MAX_GPUS))
        value_reject(reader, OPT_MAX_GPUS,
                     "a job can keep to this limit only by waiting; add --wait");
}

void config_read_sharing(struct config *config, struct reader *reader)
{
    struct sharing_config *sharing = &config->sharing;
    read_auto(config, reader);
    read_wait(sharing, reader);
    read_min_free(sharing, reader);
    read_max_gpus(sharing, reader);
    /* Inside a job, the variable was meant for the outer launcher, which waits for this one. */
    sharing->detach =
        value_given(reader, OPT_DETACH) &&
        !(is_from_variable(reader, OPT_DETACH) && env_get(config->env, "GPULAUNCH_JOB_ID"));
    value_text(reader, OPT_NAME, &sharing->name);
    const char *name = NULL;
    value_word(reader, OPT_NAME, &name);
    if (!name)
        sharing->name = NULL;
    else if (strlen(sharing->name) > LONGEST_NAME)
        value_reject(reader, OPT_NAME, "give a name of at most %d bytes", LONGEST_NAME);
    value_duration(reader, OPT_TIME_LIMIT, &sharing->time_limit);
    sharing->all = value_given(reader, OPT_ALL);
    sharing->follow = value_given(reader, OPT_FOLLOW);
    sharing->lines = -1;
    value_int(reader, OPT_LINES, 0, INT_MAX, &sharing->lines);
    sharing->yes = value_given(reader, OPT_YES);
}
