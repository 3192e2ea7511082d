// Takes the place of NCCL. Ranks leave each other messages as files, and collectives meet in the order of their calls.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "device.h"

using namespace stand_in;
using Bytes = std::string;
using Messages = std::vector<Bytes>;  // by rank

constexpr size_t kBufferedSend = 1 << 16;  // a send or a broadcast up to this size does not wait for its receivers

struct ncclComm {
  std::string id;
  int rank, size;
  long launched = 0, meetings = 0, splits = 0;
  std::atomic<long> finished{0};
  std::map<int, long> sent, received;  // by peer
  std::map<int, long> broadcasts;      // the small ones, by root
  bool is_connected = false, is_finalized = false;
  std::set<std::pair<bool, int>> connected;  // for sending or not, and the peer
  std::map<int, long> handshakes;            // by peer
  std::atomic<bool> aborted{false};
};

namespace {

bool variable_is(const char* name, const char* value) { return getenv(name) && !strcmp(getenv(name), value); }

bool has_fault(const char* fault) { return variable_is("STAND_IN_FAULT", fault); }

bool is_transport_broken(ncclComm_t comm) {
  bool uses_p2p = !variable_is("NCCL_P2P_DISABLE", "1") && !variable_is("NCCL_P2P_LEVEL", "LOC");
  return has_fault("p2p") && uses_p2p && comm->size > 1;
}

// ---- Messages

std::string path_of(ncclComm_t comm, const std::string& topic, long number, int sender) {
  return folder() + "/" + comm->id + "." + topic + "." + std::to_string(number) + "." + std::to_string(sender);
}

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

void post(const std::string& path, const Bytes& bytes) {
  std::ofstream(path + ".new") << bytes;
  rename((path + ".new").c_str(), path.c_str());
}

Bytes read_message(const std::string& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

Bytes bytes_at(const void* address, size_t size) { return Bytes(static_cast<const char*>(address), size); }

// Returns every rank's message under that topic and number, or nothing once the communicator is aborted.
Messages exchange(ncclComm_t comm, const std::string& topic, long number, const Bytes& own,
                  void (*wait)(const Condition&)) {
  post(path_of(comm, topic, number, comm->rank), own);
  Messages messages;
  for (int rank = 0; rank < comm->size; rank++) {
    std::string path = path_of(comm, topic, number, rank);
    wait([&] { return comm->aborted || exists(path); });
    if (comm->aborted) return {};
    messages.push_back(read_message(path));
  }
  // Whoever has posted this one has read the one before it.
  unlink(path_of(comm, topic, number - 1, comm->rank).c_str());
  return messages;
}

Messages meet_on_host(ncclComm_t comm, const std::string& topic, const Bytes& own = "") {
  return exchange(comm, topic, 0, own, wait_on_host);
}

// ---- Collectives

thread_local int group_depth;
thread_local std::vector<std::function<void()>> grouped_collectives;

// Runs `work` on the stream, after all that was launched on this communicator before it.
void launch_in_order(ncclComm_t comm, cudaStream_t stream, std::function<Work()> prepare) {
  enqueue_prepared(stream, [=]() -> Work {
    long turn = comm->launched++;
    return [=, work = prepare()] {
      wait_on_device([&] { return comm->aborted || (comm->finished == turn && !is_transport_broken(comm)); });
      work();
      comm->finished++;
    };
  });
}

// NCCL connects its transports in the first collective, on the host.
void connect_transports(ncclComm_t comm) {
  if (comm->is_connected) return;
  wait_on_host([] { return !has_fault("connect"); });
  meet_on_host(comm, "connect");
  comm->is_connected = true;
}

void launch_collective(ncclComm_t comm, cudaStream_t stream, const std::string& name, const void* input, size_t size,
                       std::function<void(const Messages&)> finish) {
  connect_transports(comm);
  // Calls that differ never find each other's messages, and wait for ever.
  std::string topic = name + std::to_string(size);
  launch_in_order(comm, stream, [=]() -> Work {
    long number = comm->meetings++;
    return [=] {
      Messages messages = exchange(comm, topic, number, input ? bytes_at(input, size) : "", wait_on_device);
      if (!messages.empty()) finish(messages);
    };
  });
}

ncclResult_t add_collective(std::function<void()> launch) {
  count_call("collectives");
  ncclGroupStart();
  grouped_collectives.push_back(launch);
  return ncclGroupEnd();
}

ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, const std::string& name, const void* input, size_t size,
                        std::function<void(const Messages&)> finish) {
  return add_collective([=] { launch_collective(comm, stream, name, input, size, finish); });
}

struct BFloat16 {
  BFloat16(double value) {
    float single = value;
    uint32_t wide;
    memcpy(&wide, &single, 4);
    bits = single != single ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator double() const {
    uint32_t wide = bits << 16;
    float single;
    memcpy(&single, &wide, 4);
    return single;
  }
  uint16_t bits;
};

template <class Number>
void reduce_as(const Messages& messages, size_t first, size_t count, ncclRedOp_t operation, void* output) {
  for (size_t index = 0; index < count; index++) {
    auto of = [&](const Bytes& message) -> double { return reinterpret_cast<const Number*>(message.data())[first + index]; };
    double result = of(messages[0]);
    for (size_t rank = 1; rank < messages.size(); rank++) {
      double value = of(messages[rank]);
      if (operation == ncclMax) result = std::max(result, value);
      else if (operation == ncclMin) result = std::min(result, value);
      else if (operation == ncclProd) result *= value;
      else result += value;
    }
    static_cast<Number*>(output)[index] = operation == ncclAvg ? result / messages.size() : result;
  }
}

struct Type {
  size_t size;
  decltype(&reduce_as<float>) reduce;
};

template <class Number>
constexpr Type kType = {sizeof(Number), reduce_as<Number>};

// In the order of ncclDataType_t.
constexpr Type kTypes[] = {kType<int8_t>,   kType<uint8_t>,  kType<int32_t>, kType<uint32_t>, kType<int64_t>,
                           kType<uint64_t>, kType<_Float16>, kType<float>,   kType<double>,   kType<BFloat16>};

// ---- Sends and receives

struct Transfer {
  bool is_send;
  void* address;
  size_t size;
  int peer;
  ncclComm_t comm;
  cudaStream_t stream;
  std::string path;
};

thread_local std::vector<Transfer> grouped_transfers;

// The transfers of one group go on together, so their order within it cannot deadlock.
void run_transfers(ncclComm_t comm, const std::vector<Transfer>& transfers) {
  for (auto& send : transfers)
    if (send.is_send) post(send.path, bytes_at(send.address, send.size));
  for (auto& receive : transfers) {
    if (receive.is_send) continue;
    wait_on_device([&] { return comm->aborted || exists(receive.path); });
    read_message(receive.path).copy(static_cast<char*>(receive.address), receive.size);
    unlink(receive.path.c_str());
  }
  for (auto& send : transfers)
    if (send.is_send && send.size > kBufferedSend) wait_on_device([&] { return comm->aborted || !exists(send.path); });
}

// The first transfer with a peer, in each direction, holds the host until that peer connects too.
void connect_peers(ncclComm_t comm, const std::vector<Transfer>& group) {
  std::set<int> peers;
  for (auto& each : group)
    if (comm->connected.emplace(each.is_send, each.peer).second) peers.insert(each.peer);
  auto path = [&](int from, int to, int peer) {
    return path_of(comm, "handshake" + std::to_string(to), comm->handshakes[peer], from);
  };
  for (int peer : peers) post(path(comm->rank, peer, peer), "");
  for (int peer : peers) {
    wait_on_host([&] { return comm->aborted || exists(path(peer, comm->rank, peer)); });
    comm->handshakes[peer]++;
  }
}

void launch_transfers(const std::vector<Transfer>& group) {
  ncclComm_t comm = group[0].comm;
  connect_peers(comm, group);
  launch_in_order(comm, group[0].stream, [=]() -> Work {
    auto transfers = group;
    for (auto& each : transfers) {
      int sender = each.is_send ? comm->rank : each.peer, receiver = each.is_send ? each.peer : comm->rank;
      long number = (each.is_send ? comm->sent : comm->received)[each.peer]++;
      each.path = path_of(comm, "to" + std::to_string(receiver), number, sender);
    }
    return [=] { run_transfers(comm, transfers); };
  });
}

// A small broadcast fits into NCCL's buffers, so its root goes on even if the other ranks never make that call.
void launch_small_broadcast(ncclComm_t comm, cudaStream_t stream, const void* input, void* output, size_t size,
                            int root) {
  connect_transports(comm);
  launch_in_order(comm, stream, [=]() -> Work {
    long number = comm->broadcasts[root]++;
    std::vector<Transfer> transfers;
    for (int rank = 0; rank < comm->size; rank++) {
      std::string path = path_of(comm, "broadcast" + std::to_string(size) + "to" + std::to_string(rank), number, root);
      if (comm->rank == root) transfers.push_back({true, const_cast<void*>(input), size, rank, comm, stream, path});
      if (comm->rank == rank) transfers.push_back({false, output, size, root, comm, stream, path});
    }
    return [=] { run_transfers(comm, transfers); };
  });
}

ncclResult_t add_transfer(const Transfer& transfer) {
  count_call("collectives");
  ncclGroupStart();
  grouped_transfers.push_back(transfer);
  return ncclGroupEnd();
}

ncclResult_t join(ncclComm_t* result, const std::string& id, int rank, int size) {
  wait_on_host([] { return !has_fault("bootstrap"); });
  *result = new ncclComm{id, rank, size};
  Messages devices = meet_on_host(*result, "join", std::to_string(physical_device()));
  std::sort(devices.begin(), devices.end());
  bool shares_a_device = std::adjacent_find(devices.begin(), devices.end()) != devices.end();
  return shares_a_device && !getenv("NCCL_HOSTID") ? ncclInvalidUsage : ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%u", std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return join(comm, id.internal, rank, size);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t* comm, ncclConfig_t*) {
  std::string split = "split" + std::to_string(parent->splits++);
  int rank = 0, size = 0;
  for (const Bytes& message : meet_on_host(parent, split, std::to_string(colour) + " " + std::to_string(key))) {
    int their_colour, their_key;
    std::istringstream(message) >> their_colour >> their_key;
    size += their_colour == colour;
    rank += their_colour == colour && their_key < key;
  }
  *comm = nullptr;
  if (colour == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  return join(comm, parent->id + "." + split + "." + std::to_string(colour), rank, size);
}

// It waits for the other ranks of the host, as NCCL's manual allows and NCCL 2.31 does.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  wait_on_host([&] { return comm->aborted || comm->finished == comm->launched; });
  meet_on_host(comm, "finalize");
  comm->is_finalized = true;
  return ncclSuccess;
}

// NCCL finalizes a communicator here if its owner has not, as nccl2 has not.
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return comm && !comm->is_finalized ? ncclCommFinalize(comm) : ncclSuccess; }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->aborted = true;  // torch aborts twice, the second time with null
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth > 0) return ncclSuccess;
  for (auto& launch : std::exchange(grouped_collectives, {})) launch();
  if (!grouped_transfers.empty()) launch_transfers(std::exchange(grouped_transfers, {}));
  return ncclSuccess;
}

#ifdef NCCL_SIM_INFO_INITIALIZER
// Ends a group with an estimate of its time, and runs none of it.
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  group_depth--;
  grouped_collectives.clear();
  grouped_transfers.clear();
  info->estimatedTime = 1;
  return ncclSuccess;
}
#endif

// nccl2 registers the memory of every private pool, such as a CUDA graph's.
ncclResult_t ncclCommRegister(const ncclComm_t, void* address, size_t, void** handle) {
  *handle = address;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_transfer({true, const_cast<void*>(input), count * kTypes[type].size, peer, comm, stream});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add_transfer({false, output, count * kTypes[type].size, peer, comm, stream});
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, "all_reduce", input, count * kTypes[type].size,
                    [=](const Messages& all) { kTypes[type].reduce(all, 0, count, operation, output); });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, "reduce", input, count * kTypes[type].size, [=](const Messages& all) {
    if (comm->rank == root) kTypes[type].reduce(all, 0, count, operation, output);
  });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, "reduce_scatter", input, comm->size * count * kTypes[type].size,
                    [=](const Messages& all) { kTypes[type].reduce(all, comm->rank * count, count, operation, output); });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * kTypes[type].size;
  if (size <= kBufferedSend)
    return add_collective([=] { launch_small_broadcast(comm, stream, input, output, size, root); });
  return collective(comm, stream, "broadcast", comm->rank == root ? input : nullptr, size,
                    [=](const Messages& all) { all[root].copy(static_cast<char*>(output), size); });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t size = count * kTypes[type].size;
  return collective(comm, stream, "all_gather", input, size, [=](const Messages& all) {
    for (int rank = 0; rank < comm->size; rank++) all[rank].copy(static_cast<char*>(output) + rank * size, size);
  });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  size_t size = count * kTypes[type].size;
  return collective(comm, stream, "gather", input, size, [=](const Messages& all) {
    if (comm->rank != root) return;
    for (int rank = 0; rank < comm->size; rank++) all[rank].copy(static_cast<char*>(output) + rank * size, size);
  });
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t size = count * kTypes[type].size;
  return collective(comm, stream, "all_to_all", input, comm->size * size, [=](const Messages& all) {
    for (int rank = 0; rank < comm->size; rank++)
      all[rank].copy(static_cast<char*>(output) + rank * size, size, comm->rank * size);
  });
}

}  // extern "C"
