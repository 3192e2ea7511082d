// What the parts of the stand-in share: streams that run behind the host. docs/stand-in.md says what is modelled.
#pragma once

#include <functional>
#include <string>

struct CUstream_st;

namespace stand_in {

using Work = std::function<void()>;
using Condition = std::function<bool()>;

// Queues work for the device. During a capture it goes into the graph instead.
void enqueue(CUstream_st* stream, Work work);
// The same for work that needs a step on the host at each launch, a graph's replay included.
void enqueue_prepared(CUstream_st* stream, std::function<Work()> prepare);

void wait_on_device(const Condition& done);
// Keeps a part of a core busy, as CUDA's and NCCL's waits keep a whole one.
void wait_on_host(const Condition& done);

// The current device, as NVML numbers it.
int physical_device();
// The folder through which the processes of one pretended machine meet.
std::string folder();

// How many kernels this thread has launched, and the stream of the last.
struct Launches {
  long count = 0;
  CUstream_st* stream = nullptr;
};
Launches launches();

void count_call(const char* kind);

}  // namespace stand_in
