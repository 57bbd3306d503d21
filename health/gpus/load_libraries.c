/* Opens NVIDIA's libraries. Only re-executed helpers call this: any call into them may hang. */
#include "base/strv.h"
#include "health/gpus/nccl.h"
#include "health/gpus/nvml.h"

#include <dlfcn.h>

#define NVML_SYMBOL(need, result, name, parameters) DL_##need(struct nvml, name)
#define CUDART_SYMBOL(need, result, name, parameters) DL_##need(struct cudart, name)
#define DRIVER_SYMBOL(need, result, name, parameters) DL_##need(struct cuda_driver, name)
#define NCCL_SYMBOL(need, result, name, parameters) DL_##need(struct nccl, name)

/* The table ends in a NULL name. The library stays loaded. An optional symbol may be NULL. */
static int dl_load(const char *file, const struct dl_symbol *symbols, void *table,
                   struct error *err)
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

int nvml_load(struct nvml *nvml, struct error *err)
{
    static const struct dl_symbol symbols[] = {NVML_FUNCTIONS(NVML_SYMBOL){0}};
    /* Not the bare ".so", which can be the toolkit's stub. */
    static const char file[] = "libnvidia-ml.so.1";
    if (dl_load(file, symbols, nvml, err) < 0)
        return -1;
    /* Drivers that have the first of these calls but not the second use longer entries. */
    void *library = dlopen(file, RTLD_NOW | RTLD_NOLOAD);
    bool longer = dlsym(library, "nvmlDeviceGetConfComputeMemSizeInfo") &&
                  !dlsym(library, "nvmlDeviceGetRunningProcessDetailList");
    nvml->process_stride = longer ? 32 : sizeof(struct nv_process);
    if (!nvml->nvmlEventSetWait_v2) /* before R450; it fills the same first fields */
        nvml->nvmlEventSetWait_v2 = nvml->nvmlEventSetWait;
    return 0;
}

/* Loads `named`. If that is NULL or "", searches for `names`: on the loader's path first, then
 * where conda and the CUDA toolkit install them. */
static int load(const char *named, const char *const *names, const struct dl_symbol *symbols,
                void *table, struct error *err)
{
    if (named && *named)
        return dl_load(named, symbols, table, err) < 0 ? FAIL(err, EXIT_SETUP, "%s", err->text) : 0;
    AUTO_STRV struct strv folders = {0};
    strv_add(&folders, "");
    if (getenv("CONDA_PREFIX"))
        strv_addf(&folders, "%s/lib/", getenv("CONDA_PREFIX"));
    if (getenv("CUDA_HOME"))
        strv_addf(&folders, "%s/lib64/", getenv("CUDA_HOME"));
    for (size_t i = 0; i < folders.count; i++) {
        for (const char *const *name = names; *name; name++) {
            AUTO_FREE char *file = xformat("%s%s", folders.items[i], *name);
            if (dl_load(file, symbols, table, err) == 0)
                return 0;
        }
    }
    return FAIL(err, EXIT_NOT_FOUND, "no usable %.*s was found", (int)strcspn(*names, "."), *names);
}

int cudart_load(struct cudart *cudart, const char *file, struct error *err)
{
    static const struct dl_symbol symbols[] = {CUDART_FUNCTIONS(CUDART_SYMBOL){0}};
    static const char *const names[] = {"libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0",
                                        "libcudart.so", NULL};
    return load(file, names, symbols, cudart, err);
}

int cuda_driver_load(struct cuda_driver *driver, struct error *err)
{
    static const struct dl_symbol symbols[] = {CUDA_DRIVER_FUNCTIONS(DRIVER_SYMBOL){0}};
    return dl_load("libcuda.so.1", symbols, driver, err);
}

int nccl_load(struct nccl *nccl, const char *file, struct error *err)
{
    static const struct dl_symbol symbols[] = {NCCL_FUNCTIONS(NCCL_SYMBOL){0}};
    static const char *const names[] = {"libnccl.so.2", "libnccl.so", NULL};
    return load(file, names, symbols, nccl, err);
}

char *nccl_version(const struct nccl *nccl)
{
    int code = 0;
    nccl->ncclGetVersion(&code);
    int scale = code < 10000 ? 1000 : 10000; /* the encoding changed in 2.9 */
    return xformat("%d.%d.%d", code / scale, code % scale / 100, code % 100);
}
