/* What the user's terminal can show: its size, bold and colour, and a line that is drawn again. */
#pragma once

#include "base/text.h"

/* Finds out which standard streams are terminals. The other functions then do not block. */
void terminal_inspect(void);
bool is_terminal(int fd);

struct screen {
    size_t columns, lines;
};

/* That of the terminal at `fd`; else COLUMNS and LINES; else `columns`, and no limit on lines. */
struct screen terminal_size(int fd, size_t columns);

/* All but the first are bold. No colour is yellow, which cannot be read on white. */
enum style { STYLE_PLAIN, STYLE_BOLD, STYLE_GOOD, STYLE_WARNING, STYLE_BAD };

/* The escape sequence that starts a style on `fd`; STYLE_PLAIN ends it. It is "" for a pipe or a
 * file, and with NO_COLOR or TERM=dumb. */
const char *terminal_style(int fd, enum style style);
/* Whether the terminal's last line may be drawn again, since no other command writes there. */
bool terminal_is_ours(void);
