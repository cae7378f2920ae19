// Vectors, scratch memory and threads. `library.py` joins the files of this folder into one source.

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

using Int = int64_t;

#ifdef __AVX512F__
using Vector = __m512;
#define INTRINSIC(name) _mm512_##name##_ps
#else
using Vector = __m256;
#define INTRINSIC(name) _mm256_##name##_ps
#endif
#define INLINED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

constexpr Int LANES = sizeof(Vector) / sizeof(float);

static inline Vector splat(float x) { return INTRINSIC(set1)(x); }
static inline Vector multiply_add(Vector a, Vector b, Vector c) { return INTRINSIC(fmadd)(a, b, c); }
static inline Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }

#ifdef __AVX512F__
INLINED __mmask16 first_lanes(Int count) { return (1 << std::max<Int>(count, 0)) - 1; }
INLINED Vector load_few(const float* from, Int count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
INLINED void store_few(float* to, Vector x, Int count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }
#else
INLINED __m256i first_lanes(Int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
INLINED Vector load_few(const float* from, Int count) { return _mm256_maskload_ps(from, first_lanes(count)); }
INLINED void store_few(float* to, Vector x, Int count) { _mm256_maskstore_ps(to, first_lanes(count), x); }
#endif

// These touch only the first `count` floats, which may be none.
INLINED Vector load(const float* from, Int count = LANES) {
  return __builtin_expect(count >= LANES, 1) ? INTRINSIC(loadu)(from) : load_few(from, count);
}

INLINED void store(float* to, Vector x, Int count = LANES) {
  __builtin_expect(count >= LANES, 1) ? INTRINSIC(storeu)(to, x) : store_few(to, x, count);
}

// Memory for one thread's tiles, aligned to cache lines. It is valid until the next call.
static float* scratch(Int floats) {
  static thread_local std::vector<float> memory;
  if (Int(memory.size()) < floats + 16) memory.resize(floats + 16);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t(63));
}

// Gives each thread a share [start, stop) of `count` items.
template <class Work>
static void in_parallel(Int threads, Int count, Work work) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (Int thread = 0; thread < threads; thread++) {
    Int start = count * thread / threads, stop = count * (thread + 1) / threads;
    if (start < stop) work(start, stop);
  }
}

extern "C" int is_amd() { return __builtin_cpu_is("amd"); }
