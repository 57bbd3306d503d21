/* The driver.* findings: whether the driver is there, can be opened, and supports the runtime. */
#include "health/checks/checks.h"
#include "health/gpus/nvml.h"

static bool check_devices(struct findings *findings, const struct facts *facts)
{
    const struct strv *denied = &facts->host.denied_devices;
    for (size_t i = 0; i < denied->count; i++)
        FAULT(findings, DRIVER_DEVICES,
              "join the group that owns it (ls -l /dev/nvidia*), or: sudo chmod a+rw /dev/nvidia*",
              "%s cannot be opened by this user", denied->items[i]);
    if (facts->host.devices > 0)
        PASS(findings, DRIVER_DEVICES, "the device files can be opened");
    SKIP(findings, DRIVER_DEVICES, "there is no /dev/nvidia* here");
    return denied->count == 0;
}

static void check_runtime(struct findings *findings, const struct facts *facts)
{
    int runtime = facts->software.cudart_version;
    /* The runtime's own view counts a forward-compatibility package too. */
    int driver = facts->software.driver_cuda_version;
    driver = driver > 0 ? driver : facts->inventory->cuda_version;
    if (runtime <= 0 || driver <= 0) {
        SKIP(findings, DRIVER_RUNTIME, "no CUDA runtime to compare the driver with");
        return;
    }
    enum status status = STATUS_PASS;
    if (driver / 1000 < runtime / 1000)
        status = facts->software.cudart_guessed ? STATUS_WARN : STATUS_FAIL;
    AUTO_FREE char *fix =
        xformat("install a torch built for CUDA %d, or have the driver upgraded", driver / 1000);
    finding_note(findings, FIND_DRIVER_RUNTIME, status, status == STATUS_PASS ? NULL : fix,
                 "the driver supports CUDA %d.%d, and the runtime is %d.%d", driver / 1000,
                 driver % 1000 / 10, runtime / 1000, runtime % 1000 / 10);
}

void check_driver(struct findings *findings, const struct facts *facts)
{
    const struct inventory *inventory = facts->inventory;
    bool accessible = check_devices(findings, facts);
    if (inventory->driver == DRIVER_READY) {
        PASS(findings, DRIVER_PRESENT, "NVIDIA driver %s", inventory->driver_version);
        PASS(findings, DRIVER_MATCH, "its library and kernel module match");
        check_runtime(findings, facts);
    } else if (inventory->code == NV_VERSION_MISMATCH) {
        FAULT(findings, DRIVER_MATCH, "sudo reboot", "%s\nkernel module: %s\nlibrary: %s",
              inventory->problem, facts->host.kernel_module, inventory->library);
    } else if (accessible) {
        FAULT(findings, DRIVER_PRESENT,
              inventory->driver == DRIVER_ABSENT
                  ? "install the NVIDIA driver; in Docker add --gpus all, and under Slurm "
                    "--gres=gpu:N"
                  : "nvidia-smi; sudo dmesg | grep -i -e nvrm -e xid",
              "%s", inventory->problem);
    }
    if (inventory->driver != DRIVER_READY)
        findings_skip(findings, "driver. gpu.", "needs a working driver");
}
