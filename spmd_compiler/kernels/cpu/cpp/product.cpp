// Matrix products that compute an operand while they pack it: the GELU of a matrix, or the windows of an image.
//
// A block of the right operand is packed into panels that stay in the second-level cache. A few rows of the left
// operand at a time run over all those panels, with their sums in registers.

constexpr Int ROWS = LANES == 16 ? 8 : 6, PANEL = 2 * LANES;  // of the tile in registers
constexpr Int BLOCK = 48 * 1024;  // floats of the right operand that are packed at once
constexpr Int STRIP = 48;         // rows of a transposed left operand that are packed at once

template <Int N>
static inline Vector polynomial(Vector x, const float (&coefficients)[N]) {
  Vector total = splat(coefficients[N - 1]);
  UNROLLED for (Int i = N - 2; i >= 0; i--) total = multiply_add(total, x, splat(coefficients[i]));
  return total;
}

// The function of `gelu.py`, which supplies the constants. `count` is a multiple of LANES.
static void gelu(const float* from, float* to, Int count) {
  for (Int i = 0; i < count; i += LANES) {
    Vector x = load(from + i), square = x * x;
    Vector inside = multiply_add(x / polynomial(square, DENOMINATOR), polynomial(square, OF_VALUE), splat(0.5f));
    Vector outside = x > splat(0) ? splat(1) : splat(0);
    store(to + i, x * (square > splat(LIMIT * LIMIT) ? outside : inside));
  }
}

struct Matrix {
  const float* data;
  Int row_step, column_step;  // one of them is 1
  bool activated;

  // Rows [row, row + depth) and columns [column, column + width), as panels of [depth][PANEL].
  void pack(Int row, Int depth, Int column, Int width, float* to) const {
    const float* corner = data + row * row_step + column * column_step;
    Int padded = ceil_div(width, PANEL) * PANEL;
    if (column_step == 1) {
      // A few rows at a time, since the panels' starts share a set of the cache.
      const Int step = row_step;
      for (Int first = 0; first < depth; first += 4)
        for (Int n = 0; n < padded; n += PANEL)
          for (Int k = first; k < std::min(first + 4, depth); k++) {
            __builtin_prefetch(corner + (k + 4) * step + n);
            UNROLLED for (Int half = 0; half < PANEL; half += LANES)
              store(to + n * depth + k * PANEL + half, load(corner + k * step + n + half, width - n - half));
          }
    } else {
      for (Int n = 0; n < padded; n += 4) {
        float* panel = to + n / PANEL * PANEL * depth + n % PANEL;
        const float* lines[4];
        for (Int j = 0; j < 4; j++) lines[j] = corner + std::min(n + j, width - 1) * column_step;
        Int k = 0;
        for (; k + 4 <= depth; k += 4) {
          __m128 square[4];
          UNROLLED for (Int j = 0; j < 4; j++) square[j] = _mm_loadu_ps(lines[j] + k);
          _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
          UNROLLED for (Int j = 0; j < 4; j++) _mm_storeu_ps(panel + (k + j) * PANEL, square[j]);
        }
        for (; k < depth; k++)
          for (Int j = 0; j < 4; j++) panel[k * PANEL + j] = lines[j][k];
      }
    }
    if (activated) gelu(to, to, padded * depth);
  }
};

// A row for each position of a window in a dense channels-last volume: its taps and, within each, the channels.
struct Windows {
  const float* data;
  Int channels, size[3], positions[3], kernel[3], stride[3], padding[3], dilation[3];

  struct Column {
    Int offset, place, reach[3];
  };

  void pack(Int row, Int depth, Int column, Int width, float* to) const {
    if (width % PANEL) std::fill_n(to + width / PANEL * PANEL * depth, PANEL * depth, 0.f);
    channels % LANES ? gather<1>(row, depth, column, width, to) : gather<LANES>(row, depth, column, width, to);
  }

  template <Int COUNT>
  void gather(Int row, Int depth, Int column, Int width, float* to) const {
    std::vector<Column> columns;
    for (Int n = 0; n < width; n += COUNT) {
      Column each = {(column + n) % channels, n / PANEL * PANEL * depth + n % PANEL, {}};
      for (Int dim = 2, tap = (column + n) / channels; dim >= 0; tap /= kernel[dim--])
        each.reach[dim] = tap % kernel[dim] * dilation[dim];
      each.offset += ((each.reach[0] * size[1] + each.reach[1]) * size[2] + each.reach[2]) * channels;
      columns.push_back(each);
    }
    Int position[3], sample = row;
    for (Int dim = 2; dim >= 0; sample /= positions[dim--]) position[dim] = sample % positions[dim];
    for (Int k = 0; k < depth; k++, to += PANEL) {
      Int first[3], pixel = sample;
      bool is_inside = true;
      for (Int dim = 0; dim < 3; dim++) {
        first[dim] = position[dim] * stride[dim] - padding[dim];
        pixel = pixel * size[dim] + first[dim];
        is_inside &= first[dim] >= 0 && first[dim] + (kernel[dim] - 1) * dilation[dim] < size[dim];
      }
      const Int start = pixel * channels;
      if (is_inside) {
        for (const Column& each : columns) std::memcpy(to + each.place, data + (start + each.offset), COUNT * 4);
      } else {
        for (const Column& each : columns) {
          bool exists = true;
          for (Int dim = 0; dim < 3; dim++) exists &= uint64_t(first[dim] + each.reach[dim]) < uint64_t(size[dim]);
          static const float zeros[COUNT] = {};
          std::memcpy(to + each.place, exists ? data + (start + each.offset) : zeros, COUNT * 4);
        }
      }
      Int dim = 2;
      for (; dim >= 0 && ++position[dim] == positions[dim]; dim--) position[dim] = 0;
      sample += dim < 0;
    }
  }
};

// Where a tile's sums go, and what is added to them: nothing, a bias (step 0), or the tile itself.
struct Target {
  float* data;
  Int step;
  const float* addend;
  Int addend_step;
};

template <Int R, Int VECTORS>
INLINED void multiply_tile(const Matrix& left, const float* panel, Int depth, Target out, Int column, Int width) {
  Vector sums[R][VECTORS] = {};
  const float* a = left.data;
  const Int row_step = left.row_step, column_step = left.column_step;
  UNROLLED for (Int r = 0; r < R; r++) __builtin_prefetch(out.data + r * out.step + column, 1);
#pragma GCC unroll 2
  for (Int k = 0; k < depth; k++, a += column_step, panel += PANEL) {
    UNROLLED for (Int r = 0; r < R; r++)
      UNROLLED for (Int v = 0; v < VECTORS; v++)
        sums[r][v] = multiply_add(splat(a[r * row_step]), load(panel + v * LANES), sums[r][v]);
  }
  UNROLLED for (Int r = 0; r < R; r++)
    UNROLLED for (Int v = 0; v < VECTORS; v++) {
      Int at = column + v * LANES, count = width - v * LANES;
      Vector addend = out.addend ? load(out.addend + r * out.addend_step + at, count) : splat(0);
      store(out.data + r * out.step + at, sums[r][v] + addend, count);
    }
}

template <Int R>
static void multiply_rows(Int rows, const Matrix& left, const float* panels, Int depth, Int width, Target out) {
  if constexpr (R > 1)
    if (rows < R) return multiply_rows<R - 1>(rows, left, panels, depth, width, out);
  if (left.column_step == 1 && rows >= 2 * R)  // the next rows
    for (Int r = R; r < 2 * R; r++)
      for (Int k = 0; k < depth; k += 16) __builtin_prefetch(left.data + r * left.row_step + k, 0, 2);
  Int n = 0;
  for (; n + PANEL <= width; n += PANEL) multiply_tile<R, 2>(left, panels + n * depth, depth, out, n, PANEL);
  for (; n < width; n += LANES) {
    const float* half = panels + n / PANEL * PANEL * depth + n % PANEL;
    multiply_tile<R, 1>(left, half, depth, out, n, width - n);
  }
}

// A copy of `lines` runs of `length` floats, `step` apart, at a pitch of `pitch`.
static void pack_lines(const float* from, Int step, Int lines, Int length, float* to, Int pitch, bool activated) {
  for (Int line = 0; line < lines; line++)
    for (Int i = 0; i < pitch; i += LANES) {
      __builtin_prefetch(from + (line + ROWS) * step + i, 0, 2);
      store(to + line * pitch + i, load(from + line * step + i, length - i));
    }
  if (activated) gelu(to, to, lines * pitch);
}

// Columns [first, last) of out[m][n] = left[m][k] right[k][n] + bias[n].
template <class Right>
static void multiply(Matrix left, const Right& right, const float* bias, float* out, Int m, Int n, Int k, Int first,
                     Int last) {
  const bool is_transposed = left.column_step != 1;
  const Int most = is_transposed || (left.activated && n > 192) ? 128 : 256;
  const Int deepest = std::min(k, ceil_div(ceil_div(k, ceil_div(k, most)), LANES) * LANES);
  const Int panels = ceil_div(last - first, PANEL);
  const Int widest = ceil_div(panels, ceil_div(panels, BLOCK / deepest / PANEL)) * PANEL;
  float *block = scratch(BLOCK + 256 * STRIP), *strip = block + BLOCK;
  for (Int column = first; column < last; column += widest) {
    for (Int start = 0; start < k; start += deepest) {
      Int depth = std::min(deepest, k - start), width = std::min(widest, last - column);
      right.pack(start, depth, column, width, block);
      for (Int row = 0; row < m; row += ROWS) {
        Matrix part = left;
        part.data += row * left.row_step + start * left.column_step;
        if (is_transposed) {
          if (row % STRIP == 0) pack_lines(part.data, left.column_step, depth, m - row, strip, STRIP, left.activated);
          part = {strip + row % STRIP, 1, STRIP};
        } else if (left.activated) {
          Int pitch = ceil_div(depth, LANES) * LANES;
          pack_lines(part.data, left.row_step, std::min(ROWS, m - row), depth, strip, pitch, true);
          part = {strip, pitch, 1};
        }
        float* corner = out + row * n + column;
        Target target = start ? Target{corner, n, corner, n} : Target{corner, n, bias ? bias + column : nullptr, 0};
        multiply_rows<ROWS>(m - row, part, block, depth, width, target);
      }
    }
  }
}

extern "C" void product(const float* left, const float* right, const float* bias, float* out, const Int* numbers) {
  const Int *size = numbers, *steps = numbers + 3, *activated = numbers + 7;
  Matrix a = {left, steps[0], steps[1], bool(activated[0])}, b = {right, steps[2], steps[3], bool(activated[1])};
  multiply(a, b, bias, out, size[0], size[1], size[2], 0, size[1]);
}

// out[output channel][tap][input channel], from a dense channels-last gradient and input.
extern "C" void weight_gradient(const float* gradient, const float* x, float* out, const Int* numbers) {
  const Int threads = numbers[0], batch = numbers[1], outputs = numbers[2];
  Windows windows = {x, numbers[3]};
  numbers += 4;
  for (Int* field : {windows.size, windows.positions, windows.kernel, windows.stride, windows.padding, windows.dilation})
    std::copy_n(numbers, 3, field), numbers += 3;
  const Int n = windows.channels * windows.kernel[0] * windows.kernel[1] * windows.kernel[2];
  const Int k = batch * windows.positions[0] * windows.positions[1] * windows.positions[2];
  in_parallel(threads, ceil_div(n, PANEL), [&](Int start, Int stop) {
    multiply({gradient, 1, outputs}, windows, nullptr, out, outputs, n, k, start * PANEL, std::min(stop * PANEL, n));
  });
}
