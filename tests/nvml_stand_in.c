/* Stands in for libnvidia-ml.so.1. It reads its GPUs afresh on each call from the file named by $STAND_IN_GPUS,
   one to a line: NAME USED_MB MIG_INSTANCES [PID:MB]... */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID = 2, NOT_FOUND = 6, TOO_SMALL = 7, MIG_BASE = 100 };
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char name[64]; unsigned long long used; unsigned migs, count; Process processes[16]; } Gpu;

/* Handles count from 1. Returns the number of GPUs, and fills in the one asked for. */
static unsigned load(intptr_t handle, Gpu *gpu) {
  char line[512];
  unsigned seen = 0;
  FILE *file = fopen(getenv("STAND_IN_GPUS"), "r");
  while (fgets(line, sizeof line, file)) {
    if (++seen != handle) continue;
    int at, more;
    memset(gpu, 0, sizeof *gpu);
    sscanf(line, "%63s %llu %u%n", gpu->name, &gpu->used, &gpu->migs, &at);
    for (Process *p = gpu->processes; sscanf(line + at, " %u:%llu%n", &p->pid, &p->used, &more) == 2; p++) {
      p->used <<= 20;
      gpu->count++;
      at += more;
    }
  }
  fclose(file);
  return seen;
}
#define WITH_GPU Gpu gpu; load(handle, &gpu)

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "999.1"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = load(0, NULL); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) { *handle = index + 1; return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *handle) { *handle = atoi(uuid + 4) + 1; return OK; }
int nvmlDeviceGetName(intptr_t handle, char *out, unsigned size) { WITH_GPU; strcpy(out, gpu.name); return OK; }
int nvmlDeviceGetUUID(intptr_t handle, char *out, unsigned size) {
  sprintf(out, handle < MIG_BASE ? "GPU-%ldabc-def" : "MIG-%ldabc-def", (long)handle - 1);
  return OK;
}
int nvmlDeviceGetPciInfo_v3(intptr_t handle, char *info) { sprintf(info + 36, "00000000:%02lX:00.0", handle); return OK; }
int nvmlDeviceGetMemoryInfo(intptr_t handle, unsigned long long *memory) {
  WITH_GPU;
  memory[0] = 48ULL << 30, memory[2] = gpu.used << 20, memory[1] = memory[0] - memory[2];
  return OK;
}
int nvmlDeviceGetUtilizationRates(intptr_t handle, unsigned *rates) { rates[0] = 97, rates[1] = 0; return OK; }
int nvmlDeviceGetMigMode(intptr_t handle, unsigned *now, unsigned *next) { WITH_GPU; *now = *next = gpu.migs > 0; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(intptr_t handle, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(intptr_t handle, unsigned index, intptr_t *mig) {
  WITH_GPU;
  *mig = MIG_BASE * handle + index + 1;
  return index < gpu.migs ? OK : NOT_FOUND;
}
int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count, Process *out) {
  WITH_GPU;
  int fits = gpu.count <= *count;
  if (fits && gpu.count) memcpy(out, gpu.processes, gpu.count * sizeof *out);
  *count = gpu.count;
  return fits ? OK : TOO_SMALL;
}
int nvmlDeviceGetTopologyCommonAncestor(intptr_t a, intptr_t b, unsigned *level) { *level = 30; return OK; }
int nvmlDeviceGetP2PStatus(intptr_t a, intptr_t b, unsigned kind, unsigned *status) { *status = kind ? 5 : 0; return OK; }
