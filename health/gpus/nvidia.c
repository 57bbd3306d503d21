#include "health/gpus/nvidia.h"

#include <dlfcn.h>

struct symbol {
    const char *name;
    bool is_required;
};

#define REQUIRED_SYMBOL(result, name, ...) {#name, true},
#define OPTIONAL_SYMBOL(result, name, ...) {#name, false},
#define SYMBOLS(list) ((const struct symbol[]){list(REQUIRED_SYMBOL, OPTIONAL_SYMBOL){0}})

/* `table` has a pointer for each symbol, in the same order. The library stays loaded. */
static int load_file(const char *file, const struct symbol *symbols, void *table, struct error *err)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(err, EXIT_NOT_FOUND, "%s", dlerror());
    for (void **function = table; symbols->name; symbols++, function++) {
        *function = dlsym(library, symbols->name);
        if (!*function && symbols->is_required)
            return FAIL(err, EXIT_SETUP, "%s has no %s", file, symbols->name);
    }
    return 0;
}

/* Loads `file`. If that is NULL or "", searches for each of `names`: on the loader's path first,
 * then where conda and the CUDA toolkit install them. */
static int load_or_search(const char *file, const char *names, const struct symbol *symbols,
                          void *table, struct error *err)
{
    if (has_text(file)) {
        if (load_file(file, symbols, table, err) < 0)
            return FAIL(err, EXIT_SETUP, "%s", err->text);
        return 0;
    }
    AUTO_STRV struct strv folders = {0};
    strv_add(&folders, "");
    if (getenv("CONDA_PREFIX"))
        strv_addf(&folders, "%s/lib/", getenv("CONDA_PREFIX"));
    if (getenv("CUDA_HOME"))
        strv_addf(&folders, "%s/lib64/", getenv("CUDA_HOME"));
    AUTO_STRV struct strv files = strv_split(names, " ");
    FOR_EACH (folder, folders) {
        FOR_EACH (name, files) {
            AUTO_FREE char *path = xformat("%s%s", *folder, *name);
            if (load_file(path, symbols, table, err) == 0)
                return 0;
        }
    }
    return FAIL(err, EXIT_NOT_FOUND, "no usable %.*s was found", (int)strcspn(names, "."), names);
}

int nvml_load(struct nvml *nvml, struct error *err)
{
    const char *file = "libnvidia-ml.so.1"; /* the bare ".so" can be the toolkit's stub */
    if (load_file(file, SYMBOLS(NVML_FUNCTIONS), nvml, err) < 0)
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

int cuda_driver_load(struct cuda_driver *driver, struct error *err)
{
    return load_file("libcuda.so.1", SYMBOLS(CUDA_DRIVER_FUNCTIONS), driver, err);
}

int cudart_load(struct cudart *cudart, const char *file, struct error *err)
{
    return load_or_search(file, "libcudart.so.13 libcudart.so.12 libcudart.so.11.0 libcudart.so",
                          SYMBOLS(CUDART_FUNCTIONS), cudart, err);
}

int cublas_load(struct cublas *cublas, const char *file, struct error *err)
{
    return load_or_search(file, "libcublas.so.13 libcublas.so.12 libcublas.so.11",
                          SYMBOLS(CUBLAS_FUNCTIONS), cublas, err);
}

int nccl_load(struct nccl *nccl, const char *file, struct error *err)
{
    return load_or_search(file, "libnccl.so.2 libnccl.so", SYMBOLS(NCCL_FUNCTIONS), nccl, err);
}

const char *dl_path(const void *table)
{
    Dl_info info;
    return dladdr(*(void *const *)table, &info) ? info.dli_fname : "";
}

char *nccl_version(const struct nccl *nccl)
{
    int code = 0;
    nccl->ncclGetVersion(&code);
    int scale = code < 10000 ? 1000 : 10000; /* the encoding changed in 2.9 */
    return xformat("%d.%d.%d", code / scale, code % scale / 100, code % 100);
}

char *log_words_after(const char *log, const char *marker, const char *ends)
{
    AUTO_STRV struct strv words = {0};
    for (const char *at = log; at && (at = strstr(at, marker));) {
        at += strlen(marker);
        AUTO_FREE char *word = copy_until(at + strspn(at, " "), ends);
        if (!strv_has(&words, word))
            strv_add(&words, word);
    }
    return strv_join(&words, " ");
}
