// A stand-in for the CUDA runtime and driver, for LD_PRELOAD. Device memory is host memory.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>

#include "streams.h"

thread_local int current_device;
static thread_local cudaError_t last;
static std::mutex tables;
static auto& sizes = *new std::map<void*, size_t>;
static auto& streams = *new std::vector<Stream*>;
static auto& events = *new std::string;
static std::atomic<unsigned long long> captures{0};
static std::atomic<uintptr_t> next_address{DEVICE_START};
static std::atomic<long> synchronizations{0};
extern "C" int mock_host_is_ahead = 0;
static struct { Graph* graph; Stream* stream; unsigned long long id; } capturing[64];

struct Event {
  Stream* stream = nullptr;
  long upto = 0, synchronizations = -1;  // the latter, before it was recorded
};

Stream* stream_of(cudaStream_t stream) { return (uintptr_t)stream > 2 ? (Stream*)stream : nullptr; }
Graph* capture_on(int device) { return capturing[device].graph; }

void note(const std::string& event) {
  std::lock_guard<std::mutex> hold(tables);
  events += event + "\n";
}

void die(const std::string& why) {
  fprintf(stderr, "mock GPUs: %s\n", why.c_str());
  _exit(70);
}

static std::vector<Stream*> all_streams() {
  std::lock_guard<std::mutex> hold(tables);
  return streams;
}

static bool advance(Stream* stream) {
  std::lock_guard<std::mutex> hold(stream->lock);
  if (stream->jobs.empty() || !stream->jobs.front()()) return false;
  stream->jobs.pop_front();
  stream->done++;
  return true;
}

void drain(Stream* stream, long upto) {
  for (long idle = 0; stream->done < upto;) {
    if (advance(stream)) continue;
    usleep(2000);
    // On a GPU the other streams go on meanwhile, and a peer may need them first.
    if (++idle % 50 == 0)
      for (auto other : all_streams())
        while (other != stream && advance(other)) {}
    if (idle > 500L * setting("MOCK_TIMEOUT", 900)) die("a call on " + stream->communicator + " finds no partner");
  }
}

void drain_device(int device) {
  for (auto stream : all_streams())
    if (stream->device == device) drain(stream, stream->added);
}

static cudaError_t run_or_capture(std::function<void()> step) {
  if (auto graph = capture_on(current_device)) graph->steps.push_back(step);
  else step();
  return cudaSuccess;
}

static cudaError_t release(Graph* graph) {
  if (--graph->handles) return cudaSuccess;
  for (auto holders : graph->communicators) --*holders;
  if (!graph->communicators.empty()) note("release");
  return cudaSuccess;
}

static bool is_capturing(cudaStream_t s) { return stream_of(s) && capturing[stream_of(s)->device].stream == stream_of(s); }

extern "C" {
// For the Python side.
void mock_note(const char* event) { note(event); }
const char* mock_take_events() {
  static std::string taken;
  std::lock_guard<std::mutex> hold(tables);
  taken = std::move(events);
  events.clear();
  return taken.c_str();
}
int mock_is_capturing() { return capture_on(current_device) != nullptr; }
void mock_capture(void (*step)()) { capture_on(current_device)->steps.push_back(step); }

// Devices and memory.
cudaError_t cudaGetDeviceCount(int* n) { *n = setting("MOCK_GPUS", 4); return cudaSuccess; }
cudaError_t cudaGetDevice(int* d) { *d = current_device; return cudaSuccess; }
cudaError_t cudaSetDevice(int d) { current_device = d; return cudaSuccess; }
cudaError_t cudaGetLastError() { auto e = last; last = cudaSuccess; return e; }
cudaError_t cudaPeekAtLastError() { return last; }
cudaError_t cudaDriverGetVersion(int* v) { *v = 13000; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* v) { *v = 13000; return cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int d) {
  memset(p, 0, sizeof *p); int cc = setting("MOCK_SM", 80);
  strcpy(p->name, cc < 90 ? "NVIDIA A100 (mock)" : "NVIDIA H100 (mock)"); p->uuid.bytes[0] = d + 1; p->pciBusID = d;
  p->major = cc / 10; p->minor = cc % 10; p->totalGlobalMem = 80ul << 30; p->multiProcessorCount = cc < 90 ? 108 : 132;
  p->warpSize = 32; p->maxThreadsPerBlock = 1024; p->maxThreadsPerMultiProcessor = 2048; p->l2CacheSize = 40 << 20;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536; p->sharedMemPerBlock = 48 << 10; p->memoryBusWidth = 5120;
  p->sharedMemPerBlockOptin = (cc < 90 ? 163 : 227) << 10; p->sharedMemPerMultiprocessor = p->sharedMemPerBlockOptin + 1024;
  p->maxGridSize[0] = 2147483647; p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024; p->maxThreadsDim[2] = 64; p->unifiedAddressing = 1;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* v, cudaDeviceAttr a, int) { *v = a == cudaDevAttrClockRate || a == cudaDevAttrMemoryClockRate ? 1410000 : 0; return cudaSuccess; }
cudaError_t cudaDeviceGetPCIBusId(char* s, int n, int d) { snprintf(s, n, "0000:%02x:00.0", d); return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* v, int, int) { *v = 0; return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* lo, int* hi) { *lo = 0; *hi = -5; return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* f, size_t* t) { *f = *t = 80ul << 30; return cudaSuccess; }
static cudaError_t allocate(void** p, size_t n, uintptr_t address) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED_NOREPLACE : 0);
  *p = mmap((void*)address, n + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*p == MAP_FAILED) return last = cudaErrorMemoryAllocation;
  if (n <= 2 << 20) memset(*p, 0xFF, n);  // NaN
  std::lock_guard<std::mutex> l(tables); sizes[*p] = n + 1; return cudaSuccess;
}
cudaError_t cudaMalloc(void** p, size_t n) { return allocate(p, n, next_address.fetch_add((n | 0xFFFF) + 1)); }
cudaError_t cudaFree(void* p) { std::lock_guard<std::mutex> l(tables); if (p) munmap(p, sizes[p]), sizes.erase(p); return cudaSuccess; }
cudaError_t cudaHostAlloc(void** p, size_t n, unsigned) { return allocate(p, n, 0); }
cudaError_t cudaFreeHost(void* p) { return cudaFree(p); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void*) { memset(a, 0, sizeof *a); return cudaSuccess; }
cudaError_t cudaMemcpy(void* d, const void* s, size_t n, cudaMemcpyKind) { memmove(d, s, n); return cudaSuccess; }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t n, cudaMemcpyKind, cudaStream_t) { return run_or_capture([=] { memmove(to, from, n); }); }
cudaError_t cudaMemsetAsync(void* to, int value, size_t n, cudaStream_t) { return run_or_capture([=] { memset(to, value, n); }); }

// Streams and events.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) {
  std::lock_guard<std::mutex> hold(tables);
  *s = (cudaStream_t)streams.emplace_back(new Stream{current_device});
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { return cudaStreamCreateWithPriority(s, 0, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { *priority = 0; return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  note("synchronize");
  synchronizations++;
  if (auto stream = stream_of(s)) drain(stream, stream->added);
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() { note("synchronize"); synchronizations++; drain_device(current_device); return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) { *e = (cudaEvent_t) new Event; return cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* e) { return cudaEventCreateWithFlags(e, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  auto stream = stream_of(s);
  *(Event*)e = stream && !stream->communicator.empty() ? Event{stream, stream->added} : Event{};
  ((Event*)e)->synchronizations = synchronizations;
  if (!((Event*)e)->stream) note("record " + std::to_string((uintptr_t)e));
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) { return cudaEventRecord(e, s); }
cudaError_t cudaEventQuery(cudaEvent_t e) {
  auto [stream, upto, earlier] = *(Event*)e;
  if (mock_host_is_ahead && earlier == synchronizations) return cudaErrorNotReady;
  return !stream || stream->done >= upto ? cudaSuccess : cudaErrorNotReady;
}
static cudaError_t await(cudaEvent_t e) {
  auto event = *(Event*)e;
  if (!event.stream) return cudaSuccess;
  bool captured = capture_on(event.stream->device);
  return run_or_capture([=] {
    long upto = captured ? event.stream->added.load() : event.upto;
    note("wait " + event.stream->communicator + " " + std::to_string(upto));
    drain(event.stream, upto);
  });
}
cudaError_t cudaEventSynchronize(cudaEvent_t e) { note("host_wait " + std::to_string((uintptr_t)e)); return await(e); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t e, unsigned) { return await(e); }
cudaError_t cudaEventElapsedTime(float* time, cudaEvent_t, cudaEvent_t) { *time = 1; return cudaSuccess; }

// Graphs. A capture only records its steps, and each launch runs them.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode) {
  capturing[stream_of(s)->device] = {new Graph, stream_of(s), ++captures};
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* graph) {
  *graph = (cudaGraph_t)capture_on(stream_of(s)->device);
  capturing[stream_of(s)->device] = {};
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) {
  *status = is_capturing(s) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* n) {
  if (id) *id = is_capturing(s) ? capturing[stream_of(s)->device].id : 0;
  if (graph) *graph = (cudaGraph_t)8;
  if (n) *n = 0;
  return cudaStreamIsCapturing(s, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* n) { *n = 1; return cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  ((Graph*)graph)->handles++;
  *runnable = (cudaGraphExec_t)graph;
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  note("replay");
  for (auto& step : ((Graph*)graph)->steps) step();
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return release((Graph*)graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return release((Graph*)graph); }

// A real kernel that slips past the Python side is an error, never a silent no-op.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return last = cudaErrorNotSupported; }
int __cudaLaunchKernel() { return last = cudaErrorNotSupported; }
static int nothing() { return 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** f, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* r) {
  *f = dlsym(RTLD_DEFAULT, name); if (!*f) *f = (void*)nothing; if (r) *r = cudaDriverEntryPointSuccess; return cudaSuccess; }
int cuInit() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuDriverGetVersion(int* v) { *v = 13000; return 0; }
int cuDevicePrimaryCtxGetState(int, unsigned* f, int* active) { *f = 0; *active = 1; return 0; }
int cuCtxGetCurrent(void** c) { *c = (void*)8; return 0; }
}
