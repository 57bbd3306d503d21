/* The helper that watches the job's GPUs through NVML while the ranks run.
 *
 * It is sent {"uuids": [...]}, and sends {"gpu": POSITION, "xid": CODE} for each Xid event and
 * {"gpu": POSITION, "processes": [...]} every few seconds. */
#pragma once

int monitor_helper_main(void);
