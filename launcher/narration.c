#include "launcher/narration.h"

#include "base/signals.h"
#include "launcher/children.h"
#include "launcher/console.h"
#include "launcher/loop.h"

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
    children_describe_strays(text);
}

void narrate(const struct lifecycle *life, const struct ranks *ranks, bool has_peers,
             unsigned actions)
{
    if (!(actions & (ACTION_SAY_LINGERING | ACTION_SAY_LINGER_OVER | ACTION_SAY_WAITING |
                     ACTION_SAY_KILLING)))
        return;
    AUTO_TEXT struct text who = {0};
    describe_remaining(&who, ranks);
    struct label left = show_duration(life->deadline - loop_now());
    if (!who.length && has_peers && actions & ACTION_SAY_WAITING)
        text_printf(&who, "the other nodes' ranks, which use this node's store,");
    if (!who.length)
        return;
    if (actions & ACTION_SAY_LINGERING && life->adopted)
        say("the command is done, but has left %s; the job goes on while any of that holds a GPU, "
            "and for %s more (--linger)",
            who.data, show_duration(life->linger).text);
    else if (actions & ACTION_SAY_LINGERING)
        say("the ranks are done; waiting up to %s (--linger) for %s", left.text, who.data);
    if (actions & ACTION_SAY_LINGER_OVER)
        say_warning("stopping what the ranks left running, after --linger %s: %s",
                    show_duration(life->linger).text, who.data);
    if (actions & ACTION_SAY_WAITING)
        say_always("waiting up to %s for %s to exit after %s; press Ctrl-C %s to kill now",
                   left.text, who.data, signal_name(life->signal).text,
                   life->ctrl_cs ? "again" : "twice");
    if (actions & ACTION_SAY_KILLING)
        say_always("killing %s", who.data);
}
