#include "base/words.h"

#define BLANKS " \t\r\n"

bool words_split(struct strv *words, const char *text, const char *home)
{
    *words = strv_copy(NULL);
    char quote = 0;
    while (*(text += strspn(text, BLANKS))) {
        struct text word = {0};
        if (home && starts_with(text, "~/")) {
            text_printf(&word, "%s", home);
            text++;
        }
        for (; *text && (quote || !strchr(BLANKS, *text)); text++) {
            bool escapes = !quote || (quote == '"' && strspn(text + 1, "\"\\$`"));
            if (*text == '\\' && text[1] && escapes)
                text_add(&word, ++text, 1);
            else if (*text == quote)
                quote = 0;
            else if (!quote && strchr("'\"", *text))
                quote = *text;
            else
                text_add(&word, text, 1);
        }
        strv_take(words, text_take(&word));
    }
    return !quote;
}
