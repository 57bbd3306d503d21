/* Loads the CUDA runtime and NCCL, and says what they are. It needs no GPU, and opens none. */
#include "base/channel.h"
#include "health/checks/checks.h"
#include "health/gpus/nccl_log.h"

#include <sys/mman.h>

static void put(json_t *answer, const char *key, json_t *value)
{
    json_object_set_new(answer, key, value);
}

static void read_cudart(const char *file, json_t *answer)
{
    struct cudart cuda;
    struct error err;
    int version = 0;
    put(answer, "cudart_guessed", json_boolean(!*file));
    if (cudart_load(&cuda, file, &err) < 0) {
        put(answer, "cudart_problem", encode_text(err.text));
        return;
    }
    put(answer, "cudart", encode_text(dl_path(&cuda)));
    if (cuda.cudaRuntimeGetVersion && cuda.cudaRuntimeGetVersion(&version) == CU_SUCCESS)
        put(answer, "cudart_version", json_integer(version));
    if (cuda.cudaDriverGetVersion && cuda.cudaDriverGetVersion(&version) == CU_SUCCESS)
        put(answer, "driver_cuda_version", json_integer(version));
}

/* A newer NCCL reads names that are not in our list. Each is a string in its file. */
static json_t *names_in(const char *path, const json_t *names)
{
    json_t *found = json_object();
    struct stat info;
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    void *bytes = fd < 0 || fstat(fd, &info) < 0
                      ? MAP_FAILED
                      : mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    for (size_t i = 0; bytes != MAP_FAILED && i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        put(found, name, json_boolean(memmem(bytes, (size_t)info.st_size, name, strlen(name) + 1)));
    }
    return found;
}

static void read_nccl(const json_t *request, json_t *answer)
{
    struct nccl nccl;
    struct error err;
    struct nc_id id;
    put(answer, "nccl_guessed", json_boolean(!*field_text(request, "nccl")));
    nccl_log_capture();
    if (nccl_load(&nccl, field_text(request, "nccl"), &err) < 0) {
        put(answer, "nccl_problem", encode_text(err.text));
        return;
    }
    AUTO_FREE char *version = nccl_version(&nccl);
    put(answer, "nccl", encode_text(dl_path(&nccl)));
    put(answer, "nccl_version", encode_text(version));
    put(answer, "names_in_library", names_in(dl_path(&nccl), json_object_get(request, "names")));
    const char *words = nccl.ncclGetUniqueId(&id) != NC_SUCCESS && nccl.ncclGetLastError
                            ? nccl.ncclGetLastError(NULL)
                            : "";
    if (words && strstr(words, "no socket interface"))
        put(answer, "bootstrap_problem", encode_text(words));
    AUTO_FREE char *interface = nccl_log_words_after("Bootstrap: Using", ": \n");
    AUTO_FREE char *older = nccl_log_words_after("Bootstrap : Using", ": \n");
    put(answer, "interface", encode_text(*interface ? interface : older));
}

int software_helper_main(void)
{
    struct channel channel = {.fd = CHANNEL_FD};
    const json_t *request = channel_receive(&channel);
    json_t *answer = json_object();
    read_cudart(field_text(request, "cudart"), answer);
    read_nccl(request, answer);
    channel_send(CHANNEL_FD, json_pack("{so}", "software", answer));
    _exit(0); /* NCCL's listener thread still waits for ranks */
}
