#include "launcher/job/narration.h"

#include "base/signals.h"
#include "launcher/console/messages.h"
#include "launcher/process/children.h"
#include "launcher/process/loop.h"

static void describe_remaining(struct text *text, const struct ranks *ranks)
{
    enum { SHOWN = 8 };
    int count = 0;
    for (int i = 0; i < ranks->count; i++) {
        if (ranks->items[i].child.running && count++ < SHOWN) {
            text_item(text, ", ", "%s", "");
            rank_describe(text, &ranks->items[i]);
        }
    }
    if (count > SHOWN)
        text_printf(text, " and %d more ranks", count - SHOWN);
    children_describe_orphans(text);
}

static void say_writing(const struct shutdown *shutdown, pid_t writer)
{
    AUTO_TEXT struct text who = {0};
    if (writer)
        proc_describe(&who, writer, false);
    else
        text_printf(&who, "the job");
    bool lingering = shutdown->phase == PHASE_LINGERING;
    say_always("%s is still writing; waiting up to %s for it to finish (%s sets the limit)",
               who.data, show_duration(shutdown->latest - loop_now()).text,
               lingering ? "--linger" : "--shutdown-timeout");
}

void narrate(const struct shutdown *shutdown, const struct ranks *ranks,
             const struct activity *activity, bool has_peers, unsigned actions)
{
    if (actions & ACTION_SAY_WRITING)
        say_writing(shutdown, activity->writer);
    if (!(actions & (ACTION_SAY_LINGERING | ACTION_SAY_LINGER_OVER | ACTION_SAY_WAITING |
                     ACTION_SAY_KILLING)))
        return;
    AUTO_TEXT struct text who = {0};
    describe_remaining(&who, ranks);
    struct label left = show_duration(
        (shutdown->told_of_writing ? shutdown->latest : shutdown->deadline) - loop_now());
    if (!who.length && has_peers && actions & ACTION_SAY_WAITING)
        text_printf(&who, "the other nodes' ranks, which use this node's store,");
    if (!who.length)
        return;
    if (actions & ACTION_SAY_LINGERING && shutdown->adopted)
        say("the command is done, but has left %s; the job goes on while any of that holds a GPU, "
            "and for %s more (--linger)",
            who.data, show_duration(shutdown->linger).text);
    else if (actions & ACTION_SAY_LINGERING)
        say("the ranks are done; waiting up to %s (--linger) for %s", left.text, who.data);
    if (actions & ACTION_SAY_LINGER_OVER)
        say_warning(
            "stopping what the ranks left running%s, after --linger %s: %s",
            activity->writing ? " while it still writes" : "",
            show_duration(activity->writing ? shutdown->longest_linger : shutdown->linger).text,
            who.data);
    if (actions & ACTION_SAY_WAITING)
        say_always("waiting up to %s (--shutdown-timeout) for %s to exit after %s; press Ctrl-C %s "
                   "to kill now",
                   left.text, who.data, signal_name(shutdown->signal).text,
                   shutdown->ctrl_cs ? "again" : "twice");
    if (actions & ACTION_SAY_KILLING)
        say_always(
            "killing %s%s%s", who.data, activity->writing ? " while the job still writes" : "",
            loop_now() >= shutdown->began + shutdown->grace ? "; --shutdown-timeout gives more time"
                                                            : "");
}
