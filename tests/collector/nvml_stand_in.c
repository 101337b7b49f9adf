/* A libnvidia-ml.so.1 for tests. Every call rereads the file that NVML_STAND_IN names, which holds lines of
   "key value". A key that is a function's name, without nvml or nvmlDeviceGet, sets its return code.
   As on a real H100, the energy counter steps every 100 ms and GetPowerUsage averages over a second. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef unsigned long long u64;
typedef struct { unsigned id, scope; long long stamp, latency; int type, code; union { unsigned ui; u64 ull; } value; } Field;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;

enum { NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, STEPS_IN_AVERAGE = 10 };
static const double STEP_S = 0.1;
static const u64 MIB = 1 << 20, TOTAL_MIB = 81559, RESERVED_MIB = 480;

static int text(const char *key, char *value, size_t size) {
    const char *path = getenv("NVML_STAND_IN");
    FILE *file = path ? fopen(path, "r") : NULL;
    char line[256];
    size_t length = strlen(key);
    int found = 0;
    while (file && !found && fgets(line, sizeof line, file))
        if ((found = !strncmp(line, key, length) && line[length] == ' '))
            snprintf(value, size, "%.*s", (int)strcspn(line + length + 1, "\n"), line + length + 1);
    if (file) fclose(file);
    return found;
}

static double number(const char *key, double otherwise) {
    char value[64];
    return text(key, value, sizeof value) ? atof(value) : otherwise;
}

#define MAY_FAIL(key) do { int code = number(key, number("all", 0)); if (code) return code; } while (0)

/* The counter, and the power of each of the last ten steps. */
static void sense(double *joules, double *average_w) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static double counter = 1e6, recent[STEPS_IN_AVERAGE];
    static long long step;
    struct timespec now;
    double watts = number("watts", 70);
    pthread_mutex_lock(&lock);
    clock_gettime(CLOCK_MONOTONIC, &now);
    long long due = (now.tv_sec + now.tv_nsec / 1e9) / STEP_S;
    for (step = step ? step : due - STEPS_IN_AVERAGE; step < due; step++)
        counter += number("counter_share", 1) * STEP_S * (recent[step % STEPS_IN_AVERAGE] = watts);
    *joules = counter, *average_w = 0;
    for (int at = 0; at < STEPS_IN_AVERAGE; at++) *average_w += recent[at] / STEPS_IN_AVERAGE;
    pthread_mutex_unlock(&lock);
}

const char *nvmlErrorString(int code) { return "Stand-in error"; }
int nvmlInitWithFlags(unsigned flags) { return number("Init", 0); }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.0-stand-in"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = 12080; return 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = number("gpus", 1); return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *out) {
    MAY_FAIL("Handle");
    if (index == number("faulty_gpu", -1)) return number("fault", 0);
    *out = index + 1;
    return 0;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *out) {
    unsigned index;
    MAY_FAIL("Handle");
    if (sscanf(uuid, "GPU-feed-%u", &index) != 1 || index >= number("gpus", 1)) return NOT_FOUND;
    *out = index + 1;
    return 0;
}
int nvmlDeviceGetUUID(size_t gpu, char *out, unsigned size) { snprintf(out, size, "GPU-feed-%zu", gpu - 1); return 0; }
int nvmlDeviceGetName(size_t gpu, char *out, unsigned size) {
    if (!text("name", out, size)) snprintf(out, size, number("garbled", 0) ? "\xf8\x95\xa0" : "NVIDIA H100 80GB HBM3");
    return 0;
}
int nvmlDeviceGetMigMode(size_t gpu, unsigned *now, unsigned *next) { MAY_FAIL("MigMode"); *now = *next = number("mig", 0); return 0; }

int nvmlDeviceGetTotalEnergyConsumption(size_t gpu, u64 *out) {
    double joules, average_w;
    MAY_FAIL("TotalEnergyConsumption");
    sense(&joules, &average_w);
    *out = joules * 1e3;
    return 0;
}
int nvmlDeviceGetPowerUsage(size_t gpu, unsigned *out) {
    double joules, average_w;
    MAY_FAIL("PowerUsage");
    sense(&joules, &average_w);
    *out = average_w * 1e3;
    return 0;
}
/* The call succeeds even when its field fails, and the field then reads 0. */
int nvmlDeviceGetFieldValues(size_t gpu, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->code = field->id == 186 && !field->scope ? number("Instant", number("all", 0)) : 3;
        field->type = 1;
        field->value.ui = field->code ? 0 : number("watts", 70) * 1e3;
    }
    return 0;
}
int nvmlDeviceGetEnforcedPowerLimit(size_t gpu, unsigned *out) { MAY_FAIL("EnforcedPowerLimit"); *out = number("limit_w", 700) * 1e3; return 0; }
int nvmlDeviceGetClockInfo(size_t gpu, int clock, unsigned *out) { MAY_FAIL("ClockInfo"); *out = clock == 1 ? number("mhz", 1980) : 1; return 0; }
int nvmlDeviceGetTemperature(size_t gpu, int sensor, unsigned *out) { MAY_FAIL("Temperature"); *out = 55; return 0; }
int nvmlDeviceGetUtilizationRates(size_t gpu, unsigned *out) { MAY_FAIL("UtilizationRates"); out[0] = 98, out[1] = 40; return 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(size_t gpu, u64 *out) { MAY_FAIL("Reasons"); *out = number("reasons", 0); return 0; }
int nvmlDeviceGetMemoryInfo(size_t gpu, Memory *out) {
    MAY_FAIL("MemoryInfo");
    u64 used = number("used_mib", 0) + RESERVED_MIB;
    *out = (Memory){TOTAL_MIB * MIB, (TOTAL_MIB - used) * MIB, used * MIB};
    return 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(size_t gpu, unsigned *count, Process *out) {
    MAY_FAIL("Processes");
    unsigned room = *count;
    *count = number("processes", 0);
    if (*count > room) return INSUFFICIENT_SIZE;
    /* As in a container: the host's ids, and no figure for memory. */
    for (unsigned at = 0; at < *count; at++) out[at] = (Process){5000000 + at, -1, -1, -1};
    return 0;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetCurrentClocksEventReasons(size_t gpu, u64 *out) { return nvmlDeviceGetCurrentClocksThrottleReasons(gpu, out); }
int nvmlDeviceGetMemoryInfo_v2(size_t gpu, Memory2 *out) {
    MAY_FAIL("MemoryInfo");
    u64 used = number("used_mib", 0);
    *out = (Memory2){out->version, TOTAL_MIB * MIB, RESERVED_MIB * MIB, (TOTAL_MIB - RESERVED_MIB - used) * MIB, used * MIB};
    return 0;
}
#endif
