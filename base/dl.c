#include "base/dl.h"

#include <dlfcn.h>

int dl_load(const char *file, const struct dl_symbol *symbols, void *table, struct error *err)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(err, EXIT_NOT_FOUND, "%s", dlerror());
    for (; symbols->name; symbols++) {
        void *address = dlsym(library, symbols->name);
        if (!address && symbols->required)
            return FAIL(err, EXIT_SETUP, "%s has no %s", file, symbols->name);
        memcpy((char *)table + symbols->offset, &address, sizeof address);
    }
    return 0;
}

const char *dl_path(const void *table)
{
    void *address;
    Dl_info info;
    memcpy(&address, table, sizeof address);
    return dladdr(address, &info) ? info.dli_fname : "";
}
