// A stand-in for NCCL. Messages go through files, at the last legal moment. What would hang NCCL ends the process.
#include "streams.h"
#define __CUDA_FP16_H__  // nccl.h needs none of these, and they need nvcc's headers
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <sys/stat.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <utility>

using std::string;
using std::to_string;

extern "C" int mock_solo = setting("MOCK_SOLO", 0);

struct ncclComm {
  string folder, name;
  int rank, size, device;
  std::map<int, long> sends_called, receives_called, sent, received;  // by peer
  int splits = 0;
  std::atomic<int> graphs{0};
  std::atomic<bool> aborted{false}, ended{false};
};

struct Message {
  ncclComm* comm;
  int peer;
  char* data;
  size_t bytes;
  string tag;
};

// The calls between ncclGroupStart and ncclGroupEnd, which NCCL launches as one kernel.
struct Launch {
  ncclComm* comm = nullptr;
  Stream* stream = nullptr;
  string description;
  std::vector<Message> sends, receives;
  std::vector<std::function<void()>> afterwards;
};

static thread_local int depth;
static thread_local Launch pending;
static std::atomic<int> communicators{0};

static size_t width(ncclDataType_t type) {
  static size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[type];
}

static void write_file(const string& path, const string& header, const char* data = "", size_t bytes = 0) {
  {
    std::ofstream file(path + "~");
    (file << header << "\n").write(data, bytes);
  }
  rename((path + "~").c_str(), path.c_str());
}

static string await_file(const string& path) {
  for (long waited = 0; access(path.c_str(), F_OK); waited++) {
    usleep(2000);
    if (waited > 500L * setting("MOCK_TIMEOUT", 900)) die("not every rank joins a new communicator");
  }
  string header;
  getline(std::ifstream(path), header);
  return header;
}

static string box(ncclComm* comm, int from, int to, long number) {
  return comm->folder + "/" + to_string(from) + "-" + to_string(to) + "-" + to_string(number);
}

static bool receive(const Message& m) {
  auto path = box(m.comm, m.peer, m.comm->rank, m.comm->received[m.peer]);
  std::ifstream file(path);
  if (!file) return false;
  string theirs;
  getline(file, theirs);
  if (theirs != m.tag)
    die("rank " + to_string(m.comm->rank) + " expects '" + m.tag + "', but rank " + to_string(m.peer) + " does '" + theirs + "'");
  file.read(m.data, m.bytes);
  unlink(path.c_str());
  m.comm->received[m.peer]++;
  return true;
}

static void start(const Launch& launch) {
  auto stream = launch.stream;
  {
    std::lock_guard<std::mutex> hold(stream->lock);
    note("launch " + launch.comm->name + " " + to_string(stream->added + 1) + launch.description);
    stream->jobs.push_back([launch, posted = false, arrived = size_t(0)]() mutable {
      if (mock_solo || launch.comm->aborted) return true;
      if (!std::exchange(posted, true))
        for (auto& m : launch.sends) write_file(box(m.comm, m.comm->rank, m.peer, m.comm->sent[m.peer]++), m.tag, m.data, m.bytes);
      for (; arrived < launch.receives.size(); arrived++)
        if (!receive(launch.receives[arrived])) return false;
      for (auto& step : launch.afterwards) step();
      return true;
    });
    stream->added++;
  }
  // A call on the stream that computes is not asynchronous.
  if (stream->communicator.empty()) drain(stream, stream->added);
}

static ncclResult_t submit() {
  if (depth || !pending.comm) return ncclSuccess;
  auto launch = std::exchange(pending, {});
  if (auto graph = capture_on(launch.comm->device)) {
    note("capture " + launch.comm->name);
    graph->steps.push_back([launch] { start(launch); });
    graph->communicators.push_back(&launch.comm->graphs);
    launch.comm->graphs++;
  } else {
    start(launch);
  }
  return ncclSuccess;
}

static void begin(ncclComm* comm, cudaStream_t s, const string& what) {
  static Stream legacy{-1};
  if (comm->ended) die(what + " on " + comm->name + ", which has been freed");
  pending.comm = comm;
  pending.stream = stream_of(s) ? stream_of(s) : &legacy;
  pending.description += " " + what;
  if (stream_of(s)) stream_of(s)->communicator = comm->name;
}

// Both ends must have captured a call or neither, and a replay must meet the replay of the same capture.
static string tagged(ncclComm* comm, const string& what, size_t bytes, long call) {
  return what + " of " + to_string(bytes) + " bytes, " + (capture_on(comm->device) ? "captured as call " : "call ") + to_string(call);
}

static void put(ncclComm* comm, int to, const string& what, const void* data, size_t bytes) {
  if (!mock_solo) pending.sends.push_back({comm, to, (char*)data, bytes, tagged(comm, what, bytes, comm->sends_called[to]++)});
}

static void get(ncclComm* comm, int from, const string& what, void* data, size_t bytes) {
  if (!mock_solo) pending.receives.push_back({comm, from, (char*)data, bytes, tagged(comm, what, bytes, comm->receives_called[from]++)});
}

template <class T>
static void fold(T* result, const T* terms, size_t count, int ranks, ncclRedOp_t op) {
  for (size_t i = 0; i < count; i++) {
    T a = terms[i];
    for (int rank = 1; rank < ranks; rank++) {
      T b = terms[rank * count + i];
      a = op == ncclProd ? T(a * b) : op == ncclMax ? std::max(a, b) : op == ncclMin ? std::min(a, b) : T(a + b);
    }
    result[i] = op == ncclAvg ? T(a / ranks) : a;
  }
}

// Rank r gets the reduction of the `count` elements at r * step, unless only `root` gets one.
static ncclResult_t reduce(string what, const void* in, size_t step, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, int root, ncclComm* comm, cudaStream_t s) {
  size_t bytes = count * width(type);
  begin(comm, s, what + ":" + to_string(bytes));
  what += " with type " + to_string(type) + " and op " + to_string(op);
  for (int rank = 0; rank < comm->size; rank++)
    if (root < 0 || rank == root) put(comm, rank, what, (const char*)in + rank * step * width(type), bytes);
  if (mock_solo || (root >= 0 && root != comm->rank)) return submit();
  auto terms = std::make_shared<std::vector<char>>(bytes * comm->size);
  for (int rank = 0; rank < comm->size; rank++) get(comm, rank, what, terms->data() + rank * bytes, bytes);
  pending.afterwards.push_back([=] {
#define CASE(name, T) case name: return fold((T*)out, (T*)terms->data(), count, comm->size, op);
    switch (type) {
      CASE(ncclInt8, int8_t) CASE(ncclUint8, uint8_t) CASE(ncclInt32, int32_t) CASE(ncclInt64, int64_t)
      CASE(ncclHalf, c10::Half) CASE(ncclBfloat16, c10::BFloat16) CASE(ncclFloat, float) CASE(ncclDouble, double)
      default: die("cannot reduce type " + to_string(type));
    }
  });
  return submit();
}

// Returns when all ranks have joined, as NCCL does.
static ncclResult_t join(ncclComm_t* made, string folder, int size, int rank, int device) {
  *made = new ncclComm{folder, "comm" + to_string(communicators++), rank, size, device};
  note("init " + (*made)->name + " " + to_string(size));
  if (mock_solo) return ncclSuccess;
  mkdir(folder.c_str(), 0700);
  string gpu = to_string(device) + " of " + (getenv("NCCL_HOSTID") ?: "");
  if (NCCL_MINOR >= 30 && setting("NCCL_MULTI_RANK_GPU_ENABLE", 0)) gpu += " for rank " + to_string(rank);
  write_file(folder + "/device" + to_string(rank), gpu);
  for (int peer = 0; peer < size; peer++)
    if (await_file(folder + "/device" + to_string(peer)) == gpu && peer != rank) return ncclInvalidUsage;
  return ncclSuccess;
}

static ncclResult_t end(const string& how, ncclComm* comm) {
  if (comm->graphs) die(how + " of " + comm->name + " waits for ever for the CUDA graphs that captured its calls");
  if (comm->ended.exchange(true)) die(how + " of " + comm->name + ", which has been freed");
  note(how + " " + comm->name);
  return ncclSuccess;
}

// A send has finished once its bytes are in NCCL's buffers. An abort frees those, taken or not.
static void drop_sent(ncclComm* comm) {
  for (auto [peer, count] : comm->sent)
    while (count-- && !access(box(comm, comm->rank, peer, count).c_str(), F_OK))
      write_file(box(comm, comm->rank, peer, count), "an abort, which has dropped the message");
}

extern "C" {
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  memset(id, 0, sizeof *id);
  snprintf(id->internal, sizeof id->internal, "%s/ncclXXXXXX", getenv("MOCK_DIR"));
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) { return join(comm, id.internal, size, rank, current_device); }
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) { return ncclCommInitRank(comm, size, id, rank); }
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*) { return ncclCommInitRank(comm, size, ids[0], rank); }
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  if (mock_solo) die("a rank that plays alone cannot know the parts of a split");
  string prefix = parent->folder + "/split" + to_string(parent->splits++) + "-";
  write_file(prefix + to_string(parent->rank), to_string(color) + " " + to_string(key));
  int size = 0, rank = 0;
  for (int peer = 0, their_color, their_key; peer < parent->size; peer++) {
    sscanf(await_file(prefix + to_string(peer)).c_str(), "%d %d", &their_color, &their_key);
    size += their_color == color;
    rank += their_color == color && std::pair(their_key, peer) < std::pair(key, parent->rank);
  }
  *made = nullptr;
  return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : join(made, prefix + "color" + to_string(color), size, rank, parent->device);
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { *size = comm->size; return ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { *rank = comm->rank; return ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { *error = ncclSuccess; return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t comm) { drain_device(comm->device); return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!mock_solo && !access((comm->folder + "/aborted").c_str(), F_OK)) die("a shutdown waits for a rank that has aborted");
  return end("destroy", comm);
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->aborted = true;
  end("abort", comm);
  drop_sent(comm);
  if (!mock_solo) write_file(comm->folder + "/aborted", "");
  usleep(200000);  // so that a trace shows which aborts overlap
  note("aborted " + comm->name);
  return ncclSuccess;
}
ncclResult_t ncclGroupStart() { depth++; return ncclSuccess; }
ncclResult_t ncclGroupEnd() { depth--; return submit(); }

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int to, ncclComm_t comm, cudaStream_t s) {
  begin(comm, s, "send:" + to_string(count * width(type)) + ":" + to_string(to));
  put(comm, to, "a message", data, count * width(type));
  return submit();
}
ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t s) {
  begin(comm, s, "receive:" + to_string(count * width(type)) + ":" + to_string(from));
  get(comm, from, "a message", data, count * width(type));
  return submit();
}
ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t s) {
  ncclGroupStart();
  for (int rank = 0; rank < comm->size; rank++) {
    ncclSend((const char*)in + rank * count * width(type), count, type, rank, comm, s);
    ncclRecv((char*)out + rank * count * width(type), count, type, rank, comm, s);
  }
  return ncclGroupEnd();
}
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t s) {
  return reduce("all_reduce", in, 0, out, count, type, op, -1, comm, s);
}
ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t s) {
  return reduce("reduce", in, 0, out, count, type, op, root, comm, s);
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t s) {
  return reduce("reduce_scatter", in, count, out, count, type, op, -1, comm, s);
}
ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t s) {
  size_t bytes = count * width(type);
  begin(comm, s, "all_gather:" + to_string(bytes));
  for (int rank = 0; rank < comm->size; rank++) {
    put(comm, rank, "all_gather", in, bytes);
    get(comm, rank, "all_gather", (char*)out + rank * bytes, bytes);
  }
  return submit();
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t s) {
  size_t bytes = count * width(type);
  begin(comm, s, "broadcast:" + to_string(bytes));
  for (int rank = 0; rank < comm->size && comm->rank == root; rank++) put(comm, rank, "broadcast", in, bytes);
  get(comm, root, "broadcast", out, bytes);
  return submit();
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t s) {
  return ncclBroadcast(data, data, count, type, root, comm, s);
}
}
