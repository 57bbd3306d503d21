#include "health/gpus/nccl_log.h"

#include "base/file.h"
#include "base/text.h"

#include <sys/mman.h>

static int log_fd = -1;

void nccl_log_capture(void)
{
    if ((log_fd = memfd_create("nccl.log", MFD_CLOEXEC)) < 0)
        return;
    AUTO_FREE char *path = xformat("/proc/self/fd/%d", log_fd);
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_SUBSYS", "INIT,BOOTSTRAP", 1); /* none that logs each collective */
    setenv("NCCL_DEBUG_FILE", path, 1);
}

char *nccl_log_words_after(const char *marker, const char *ends)
{
    AUTO_FREE char *log = log_fd < 0 ? NULL : file_read("/proc/self/fd/%d", log_fd);
    AUTO_STRV struct strv seen = {0};
    struct text words = {0};
    for (const char *at = log; at && (at = strstr(at, marker));) {
        at += strlen(marker);
        at += strspn(at, " ");
        AUTO_FREE char *word = xstrndup(at, strcspn(at, ends));
        if (!strv_has(&seen, word)) {
            strv_add(&seen, word);
            text_item(&words, " ", "%s", word);
        }
    }
    return text_take(&words);
}
