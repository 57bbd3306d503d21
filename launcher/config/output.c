/* Reads the options that say where the ranks' output goes. */
#include "base/parse.h"
#include "launcher/config/option_values.h"

static void read_streams(struct reader *reader, enum option_id id, unsigned char *by_rank)
{
    const char *text = NULL;
    int streams;
    value_word(reader, id, &text);
    if (!text)
        return;
    if (parse_int(text, 0, STREAM_OUT | STREAM_ERR, &streams)) {
        memset(by_rank, streams, MAX_LOCAL_RANKS);
        return;
    }
    AUTO_STRV struct strv pairs = strv_split(text, ",");
    for (size_t i = 0; i < pairs.count; i++) {
        char *value = pairs.items[i];
        const char *key = strsep(&value, ":");
        int rank;
        if (value && parse_int(key, 0, MAX_LOCAL_RANKS - 1, &rank) &&
            parse_int(value, 0, STREAM_OUT | STREAM_ERR, &streams))
            by_rank[rank] = (unsigned char)streams;
        else
            value_reject(reader, id,
                         "give 0 (none), 1 (stdout), 2 (stderr) or 3 (both), or one for each local "
                         "rank, as in 0:1,10:3");
    }
}

static void read_filter(struct reader *reader, bool *hidden)
{
    const char *text = "";
    value_word(reader, OPT_LOCAL_RANKS_FILTER, &text);
    AUTO_STRV struct strv ranks = strv_split(text, ", []");
    for (int rank = 0; ranks.count && rank < MAX_LOCAL_RANKS; rank++)
        hidden[rank] = true;
    for (size_t i = 0; i < ranks.count; i++) {
        int rank;
        if (parse_int(ranks.items[i], 0, MAX_LOCAL_RANKS - 1, &rank))
            hidden[rank] = false;
        else
            value_reject(reader, OPT_LOCAL_RANKS_FILTER, "give local ranks, such as 0,1,2");
    }
}

/* Two commas mean one literal comma. */
static void read_duplicates(struct reader *reader, enum option_id id, struct strv *texts)
{
    const char *list = NULL;
    value_text(reader, id, &list);
    while (list && *list) {
        AUTO_TEXT struct text item = {0};
        for (; *list && (*list != ',' || list[1] == ','); list += 1 + (*list == ','))
            text_add(&item, list, 1);
        strv_add(texts, text_get(&item));
        list += *list == ',';
    }
}

void config_read_output(struct output_config *output, struct reader *reader)
{
    value_path(reader, OPT_LOG_DIR, &output->log_dir);
    read_streams(reader, OPT_REDIRECTS, output->redirects);
    read_streams(reader, OPT_TEE, output->tee);
    read_filter(reader, output->hidden);
    value_text(reader, OPT_LOG_LINE_PREFIX_TEMPLATE, &output->prefix);
    if (!output->prefix || !*output->prefix)
        output->prefix = env_get(reader->env, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
    if (!output->prefix || !*output->prefix)
        output->prefix = "[${role_name}${local_rank}]:";
    read_duplicates(reader, OPT_DUPLICATE_STDOUT_FILTERS, &output->duplicates[0]);
    read_duplicates(reader, OPT_DUPLICATE_STDERR_FILTERS, &output->duplicates[1]);
    output->stdin_rank = -1;
    value_int(reader, OPT_STDIN_RANK, 0, MAX_LOCAL_RANKS - 1, &output->stdin_rank);
}
