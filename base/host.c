#include "base/host.h"

#include "base/file.h"

#include <pwd.h>
#include <sys/utsname.h>
#include <uv.h>

const char *host_name(void)
{
    static struct utsname system;
    if (!system.nodename[0])
        uname(&system);
    return system.nodename;
}

struct label host_namespace_id(pid_t pid)
{
    static struct label own;
    if (!pid && own.text[0])
        return own;
    AUTO_FREE char *boot = file_read("/proc/sys/kernel/random/boot_id");
    AUTO_FREE char *link = pid ? file_link("/proc/%d/ns/net", pid) : file_link("/proc/self/ns/net");
    const char *number = link ? link + strcspn(link, "0123456789") : "";
    struct label place;
    snprintf(place.text, sizeof place.text, "%.36s/%.*s", boot ? boot : "",
             (int)strcspn(number, "]"), number);
    if (!pid)
        own = place;
    return place;
}

bool host_same_boot(const char *place)
{
    struct label here = host_namespace_id(0);
    return strncmp(place, here.text, strcspn(here.text, "/") + 1) == 0;
}

void random_bytes(void *bytes, size_t length)
{
    int result = uv_random(NULL, NULL, bytes, length, 0, NULL);
    if (result < 0) {
        fprintf(stderr, "gpulaunch: no random bytes: %s; this needs getrandom or /dev/urandom\n",
                uv_strerror(result));
        _exit(EXIT_SETUP);
    }
}

struct label random_uuid(void)
{
    uint16_t part[8];
    random_bytes(part, sizeof part);
    struct label label;
    snprintf(label.text, sizeof label.text, "%04x%04x-%04x-4%03x-%04x-%04x%04x%04x", part[0],
             part[1], part[2], part[3] & 0xfffU, (part[4] & 0x3fffU) | 0x8000U, part[5], part[6],
             part[7]);
    return label;
}

struct label user_name(uid_t uid)
{
    struct label name;
    snprintf(name.text, sizeof name.text, "%u", uid);
    FILE *file = fopen("/etc/passwd", "re");
    char line[4096];
    struct passwd entry;
    struct passwd *found = NULL;
    while (file && fgetpwent_r(file, &entry, line, sizeof line, &found) == 0 && entry.pw_uid != uid)
        ;
    if (found)
        snprintf(name.text, sizeof name.text, "%s", entry.pw_name);
    if (file)
        fclose(file);
    return name;
}
