// What the stand-ins for the CUDA runtime and for NCCL share.
#pragma once
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

// Device memory lies between these addresses, and no other does.
constexpr uintptr_t DEVICE_START = 1ul << 45, DEVICE_END = 1ul << 46;

// Kernels run at once. NCCL calls wait in their stream until something needs them.
struct Stream {
  int device;
  std::string communicator;  // the last one that used it
  std::mutex lock;
  std::deque<std::function<bool()>> jobs;  // each answers whether it has finished
  std::atomic<long> added{0}, done{0};
};

struct Graph {
  std::vector<std::function<void()>> steps;
  std::vector<std::atomic<int>*> communicators;  // their counts of the graphs that hold them
  int handles = 1;
};

inline int setting(const char* name, int otherwise) {
  auto value = getenv(name);
  return value ? atoi(value) : otherwise;
}

extern thread_local int current_device;
Stream* stream_of(cudaStream_t stream);
Graph* capture_on(int device);
void note(const std::string& event);
[[noreturn]] void die(const std::string& why);
void drain(Stream* stream, long upto);
void drain_device(int device);
