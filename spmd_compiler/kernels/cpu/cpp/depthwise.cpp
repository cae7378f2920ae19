// Depthwise 2-D convolution with stride 1, on dense channels-last images.
//
// A vector of channels of one tile, with its margin and padding, is copied into the first-level cache. There a tap is
// a fixed offset, whatever the kernel's size and dilation.

constexpr Int TILE_ROWS = 16, TILE_COLUMNS = 32;
constexpr Int RUN = 8;  // neighbouring outputs that stay in registers

struct Depthwise {
  Int threads, batch, channels, size[2], positions[2], kernel[2], padding[2], dilation[2];

  struct Tile {
    Int sample, top, left, rows, columns;
  };

  Int taps() const { return kernel[0] * kernel[1]; }
  Int margin(Int dim) const { return (kernel[dim] - 1) * dilation[dim]; }
  Int pitch() const { return (std::min(TILE_COLUMNS, ceil_div(positions[1], RUN) * RUN) + margin(1)) * LANES; }
  Int tile_floats() const { return (TILE_ROWS + margin(0)) * pitch(); }
  Int across() const { return ceil_div(positions[1], TILE_COLUMNS); }
  Int down() const { return ceil_div(positions[0], TILE_ROWS); }
  Int tiles() const { return batch * down() * across(); }

  Tile tile(Int number) const {
    Int top = number / across() % down() * TILE_ROWS, left = number % across() * TILE_COLUMNS;
    Int rows = std::min(TILE_ROWS, positions[0] - top), columns = std::min(TILE_COLUMNS, positions[1] - left);
    return {number / across() / down(), top, left, rows, columns};
  }

  Int output_offset(const Tile& tile, Int row, Int channel) const {
    return ((tile.sample * positions[0] + tile.top + row) * positions[1] + tile.left) * channels + channel;
  }

  // Of each tap within a copied tile.
  std::vector<Int> offsets() const {
    std::vector<Int> found;
    for (Int tap = 0; tap < taps(); tap++)
      found.push_back(tap / kernel[1] * dilation[0] * pitch() + tap % kernel[1] * dilation[1] * LANES);
    return found;
  }

  void copy_input(const float* x, const Tile& tile, Int channel, float* to) const {
    const Int left = tile.left - padding[1], columns = pitch() / LANES, step = channels, count = channels - channel;
    for (Int row = 0; row < tile.rows + margin(0); row++, to += columns * LANES) {
      Int y = tile.top + row - padding[0], column = 0;
      if (y >= 0 && y < size[0]) {
        const float* line = x + (tile.sample * size[0] + y) * size[1] * channels + channel;
        for (; column < std::min(columns, -left); column++) store(to + column * LANES, splat(0));
        for (Int stop = std::min(columns, size[1] - left); column < stop; column++) {
          __builtin_prefetch(line + (left + column) * step + 16, 0, 2);  // for the next channels
          store(to + column * LANES, load(line + (left + column) * step, count));
        }
      }
      for (; column < columns; column++) store(to + column * LANES, splat(0));
    }
  }
};

// Calls `work` with the number of neighbouring taps that share their loads, as a constant.
template <class Work>
static void with_group(const Depthwise& job, Work work) {
  const Int width = job.dilation[1] == 1 ? job.kernel[1] : 1;
  if (width % 7 == 0) return work(std::integral_constant<Int, 7>());
  if (width % 5 == 0) return work(std::integral_constant<Int, 5>());
  if (width % 3 == 0) return work(std::integral_constant<Int, 3>());
  work(std::integral_constant<Int, 1>());
}

// Calls use(output, tap, input) for a run of outputs and a group of taps. Each input is loaded once.
template <Int GROUP, class Use>
INLINED void slide(const float* inputs, Use use) {
  UNROLLED for (Int i = 0; i < RUN + GROUP - 1; i++) {
    Vector input = load(inputs + i * LANES);
    asm("" : "+v"(input));  // or the compiler loads it again for each use
    UNROLLED for (Int tap = 0; tap < GROUP; tap++)
      if (i - tap >= 0 && i - tap < RUN) use(i - tap, tap, input);
  }
}

template <Int GROUP>
static void convolve_tile(const Depthwise job, const Depthwise::Tile tile, const float* copy, const Int* offsets,
                          const float* weights, Vector bias, Int channel, float* out) {
  const Int pitch = job.pitch(), taps = job.taps(), channels = job.channels;
  for (Int row = 0; row < tile.rows; row++) {
    float* line = out + job.output_offset(tile, row, channel);
    for (Int column = 0; column < tile.columns; column += RUN) {
      Vector sums[RUN], group[GROUP];
      UNROLLED for (Int j = 0; j < RUN; j++) sums[j] = bias;
      for (Int first = 0; first < taps; first += GROUP) {
        UNROLLED for (Int tap = 0; tap < GROUP; tap++) group[tap] = load(weights + (first + tap) * LANES);
        slide<GROUP>(copy + row * pitch + column * LANES + offsets[first],
                     [&](Int j, Int tap, Vector input) { sums[j] = multiply_add(group[tap], input, sums[j]); });
      }
      UNROLLED for (Int j = 0; j < RUN; j++)
        if (column + j < tile.columns) store(line + (column + j) * channels, sums[j], channels - channel);
    }
  }
}

// `weights` is [channel][tap]. With `mirrored`, the taps are read backwards, which gives the input's gradient.
extern "C" void depthwise(const float* x, const float* weights, const float* bias, float* out, const Int* numbers) {
  const bool mirrored = numbers[0];
  Depthwise job;
  std::memcpy(&job, numbers + 1, sizeof job);
  const Int taps = job.taps(), channels = job.channels;
  const std::vector<Int> offsets = job.offsets();
  std::vector<float> by_tap(ceil_div(channels, LANES) * LANES * taps);
  for (Int channel = 0; channel < channels; channel++) {
    float* lane = &by_tap[channel / LANES * LANES * taps + channel % LANES];
    for (Int tap = 0; tap < taps; tap++) lane[tap * LANES] = weights[channel * taps + (mirrored ? taps - 1 - tap : tap)];
  }
  in_parallel(job.threads, job.tiles(), [&](Int start, Int stop) {
    float* copy = scratch(job.tile_floats());
    for (Int number = start; number < stop; number++) {
      const auto tile = job.tile(number);
      for (Int channel = 0; channel < channels; channel += LANES) {
        job.copy_input(x, tile, channel, copy);
        const Vector initial = bias ? load(bias + channel, channels - channel) : splat(0);
        with_group(job, [&](auto group) {
          convolve_tile<group()>(job, tile, copy, offsets.data(), &by_tap[channel * taps], initial, channel, out);
        });
      }
    }
  });
}

// Adds the products of a group of taps with a tile of the gradient to out[tap * step].
template <Int GROUP>
static void correlate_tile(const Depthwise::Tile tile, Int pitch, const float* inputs, const float* terms, float* out,
                           Int step, Int count) {
  constexpr Int SETS = 7 / GROUP;  // of sums, so that few additions wait for one another
  Vector sums[SETS][GROUP] = {}, run[RUN];
  for (Int row = 0; row < tile.rows; row++) {
    Int at = row * pitch, left = tile.columns;
    for (; left >= RUN; left -= RUN, at += RUN * LANES) {
      UNROLLED for (Int j = 0; j < RUN; j++) run[j] = load(terms + at + j * LANES);
      slide<GROUP>(inputs + at, [&](Int j, Int tap, Vector input) {
        sums[j % SETS][tap] = multiply_add(run[j], input, sums[j % SETS][tap]);
      });
    }
    for (; left; left--, at += LANES)
      UNROLLED for (Int tap = 0; tap < GROUP; tap++)
        sums[0][tap] = multiply_add(load(terms + at), load(inputs + at + tap * LANES), sums[0][tap]);
  }
  UNROLLED for (Int tap = 0; tap < GROUP; tap++) {
    UNROLLED for (Int set = 1; set < SETS; set++) sums[0][tap] += sums[set][tap];
    store(out + tap * step, load(out + tap * step, count) + sums[0][tap], count);
  }
}

// Adds to out[tap][channel]. Its last row, after the taps, gets the bias's gradient.
extern "C" void depthwise_weight_gradient(const float* gradient, const float* x, float* out, const Int* numbers) {
  Depthwise job;
  std::memcpy(&job, numbers, sizeof job);
  const std::vector<Int> offsets = job.offsets();
  in_parallel(job.threads, ceil_div(job.channels, LANES), [&](Int start, Int stop) {
    const Int taps = job.taps(), channels = job.channels, pitch = job.pitch();
    float *copy = scratch(job.tile_floats() + TILE_ROWS * pitch), *terms = copy + job.tile_floats();
    for (Int number = 0; number < job.tiles(); number++) {
      const auto tile = job.tile(number);
      for (Int channel = start * LANES; channel < stop * LANES; channel += LANES) {
        const Int count = channels - channel;
        job.copy_input(x, tile, channel, copy);
        Vector total = splat(0);
        for (Int row = 0; row < tile.rows; row++) {
          const float* line = gradient + job.output_offset(tile, row, channel);
          for (Int column = 0; column < tile.columns; column++) {
            Vector term = load(line + column * channels, count);
            store(terms + row * pitch + column * LANES, term);
            total += term;
          }
        }
        float* sums = out + channel;
        store(sums + taps * channels, load(sums + taps * channels, count) + total, count);
        with_group(job, [&](auto group) {
          for (Int tap = 0; tap < taps; tap += group())
            correlate_tile<group()>(tile, pitch, copy + offsets[tap], terms, sums + tap * channels, channels, count);
        });
      }
    }
  });
}
