/* A rank in C: sums one number from every rank with NCCL.
 *
 *     cc nccl_worker.c -I$CUDA_HOME/include -L$CUDA_HOME/lib64 -lnccl -lcudart -o nccl_worker
 *     gpulaunch --gpus 0,1 --no-python ./nccl_worker
 *
 * With --no-python, rank 0 can listen on MASTER_PORT. Here it sends NCCL's id to the others. */
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static void require(int holds, const char *what, const char *detail)
{
    if (!holds) {
        fprintf(stderr, "nccl_worker: %s: %s\n", what, detail);
        exit(1);
    }
}

static void cuda(cudaError_t result)
{
    require(result == cudaSuccess, "CUDA", cudaGetErrorString(result));
}

static void nccl(ncclResult_t result)
{
    require(result == ncclSuccess, "NCCL", ncclGetErrorString(result));
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    require(value != NULL, name, "not set; start me with gpulaunch --no-python");
    return value;
}

static int number(const char *name)
{
    return (int)strtol(variable(name), NULL, 10);
}

static void send_id(const struct addrinfo *master, const ncclUniqueId *id, int peers)
{
    int server = socket(master->ai_family, SOCK_STREAM, 0);
    require(server >= 0, "socket", "failed");
    /* The launcher holds the port too, so that no other job can take it. */
    setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    require(bind(server, master->ai_addr, master->ai_addrlen) == 0 &&
                listen(server, SOMAXCONN) == 0,
            "MASTER_PORT", "cannot listen");
    for (; peers > 0; peers--) {
        int peer = accept(server, NULL, NULL);
        require(peer >= 0 && write(peer, id, sizeof *id) == sizeof *id, "a peer", "went away");
        close(peer);
    }
    close(server);
}

static void receive_id(const struct addrinfo *master, ncclUniqueId *id)
{
    for (int tries = 0; tries < 6000; tries++) {
        int peer = socket(master->ai_family, SOCK_STREAM, 0);
        require(peer >= 0, "socket", "failed");
        int got = connect(peer, master->ai_addr, master->ai_addrlen) == 0 &&
                  recv(peer, id, sizeof *id, MSG_WAITALL) == sizeof *id;
        close(peer);
        if (got)
            return;
        usleep(20000);
    }
    require(0, "rank 0", "did not answer in two minutes");
}

static ncclUniqueId share_id(int rank, int ranks)
{
    struct addrinfo *master;
    int result = getaddrinfo(variable("MASTER_ADDR"), variable("MASTER_PORT"),
                             &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &master);
    require(result == 0, "MASTER_ADDR", gai_strerror(result));
    ncclUniqueId id;
    if (rank == 0) {
        nccl(ncclGetUniqueId(&id));
        send_id(master, &id, ranks - 1);
    } else {
        receive_id(master, &id);
    }
    freeaddrinfo(master);
    return id;
}

int main(void)
{
    int rank = number("RANK");
    int ranks = number("WORLD_SIZE");
    cuda(cudaSetDevice(number("LOCAL_RANK")));
    ncclComm_t comm;
    nccl(ncclCommInitRank(&comm, ranks, share_id(rank, ranks), rank));

    float value = (float)(rank + 1);
    void *on_gpu;
    cudaStream_t stream;
    cuda(cudaStreamCreateWithFlags(&stream, cudaStreamDefault));
    cuda(cudaMalloc(&on_gpu, sizeof value));
    cuda(cudaMemcpy(on_gpu, &value, sizeof value, cudaMemcpyHostToDevice));
    nccl(ncclAllReduce(on_gpu, on_gpu, 1, ncclFloat, ncclSum, comm, stream));
    cuda(cudaStreamSynchronize(stream));
    cuda(cudaMemcpy(&value, on_gpu, sizeof value, cudaMemcpyDeviceToHost));
    printf("rank %d of %d: the sum is %g\n", rank, ranks, value);

    cuda(cudaFree(on_gpu));
    nccl(ncclCommDestroy(comm));
    return 2 * value != (float)(ranks * (ranks + 1));
}
