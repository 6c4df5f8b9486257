// Attention over the token tree, fused, for CPUs. cpu_kernel.py builds and calls it.
//
// A *tile* of consecutive queries lies across the lanes of a few vectors, and meets the keys that
// it sees one number at a time. So keys and values are read where they lie, and the running softmax
// never adds across lanes.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <memory>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// kVectors * kAtOnce sums stay in registers, with room for their inputs.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAtOnce = 8;
#elif defined(__AVX__)
constexpr int kLanes = 8, kAtOnce = 4;
#else
constexpr int kLanes = 4, kAtOnce = 4;
#endif
constexpr int kVectors = 3, kTile = kVectors * kLanes, kBlock = 128;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

// One number for each query of a tile.
struct Row {
  Floats part[kVectors];
};

// As in sight.py. Each head has `rows` queries, `group` for each token.
struct Problem {
  const float *queries, *keys, *values;
  const int32_t *slot, *earliest, *positions, *since, *until;
  float *mixed, *log_sums;
  int64_t heads, rows, group, slots, size;
  float cap;
};

inline Floats all(float x) { return x - Floats{}; }

// For x <= 0, within float32's rounding. Minus infinity gives zero, and NaN stays.
inline Floats exp_of(Floats x) {
  // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
  const float rounder = 0x1.8p23f + 127;
  const Floats shifted = x * 1.44269504f + rounder, halvings = shifted - rounder;
  const Floats rest = x - halvings * 0.693359375f + halvings * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = all(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) {
    series = series * rest + term;
  }
  return x < -87.f ? Floats{} : series * (Floats)((Ints)shifted << 23);
}

// cap * tanh(x / cap). What is not finite stays so.
inline Floats capped(Floats x, float cap) {
  const Floats size = x < 0.f ? -x : x, small = exp_of(size * (-2 / cap));
  const Floats bent = size < INFINITY ? cap * (1.f - small) / (1.f + small) : size;
  return x < 0.f ? -bent : bent;
}

// out[i] += the sum over steps of number(i, step) * in[step]. Both products are made of this.
template <int kCount, typename Number>
inline void add_products(Row* out, const Row* in, int64_t steps, Number number) {
  Floats sums[kCount][kVectors] = {};
#pragma GCC unroll 4
  for (int64_t step = 0; step < steps; ++step) {
    for (int i = 0; i < kCount; ++i) {
      for (int v = 0; v < kVectors; ++v) sums[i][v] += number(i, step) * in[step].part[v];
    }
  }
  for (int i = 0; i < kCount; ++i) {
    for (int v = 0; v < kVectors; ++v) out[i].part[v] += sums[i][v];
  }
}

struct Range {
  int32_t least = INT32_MAX, most = INT32_MIN;
};

inline Range range_of(const Ints (&numbers)[kVectors]) {
  Range range;
  for (int at = 0; at < kTile; ++at) {
    const int32_t number = numbers[at / kLanes][at % kLanes];
    range = {std::min(range.least, number), std::max(range.most, number)};
  }
  return range;
}

// Most keys of a long prompt are seen by all the queries of a tile, and need no mask.
struct Seen {
  int32_t slot;
  bool by_all;
};

// A thread's scratch memory, which serves one tile after another.
class Tile {
 public:
  explicit Tile(const Problem& problem)
      : p_(problem), seen_(p_.slots), queries_(p_.size), mixed_(p_.size) {}

  void attend(int64_t head, int64_t first_row) {
    const int64_t rows = std::min<int64_t>(kTile, p_.rows - first_row);
    const int64_t offset = head * p_.rows + first_row;
    load(p_.queries + offset * p_.size, first_row, rows);
    const int64_t count = list_seen();
    for (int64_t start = 0; start < count; start += kBlock) {
      add_block(head, &seen_[start], std::min<int64_t>(kBlock, count - start));
    }
    store(p_.mixed + offset * p_.size, p_.log_sums + offset, rows);
  }

 private:
  void load(const float* queries, int64_t first_row, int64_t rows) {
    for (int64_t at = 0; at < kTile; ++at) {
      const int64_t row = std::min(at, rows - 1);  // The last query fills a short tile.
      const int64_t token = (first_row + row) / p_.group, v = at / kLanes, lane = at % kLanes;
      slot_[v][lane] = p_.slot[token];
      earliest_[v][lane] = p_.earliest[token];
      for (int64_t e = 0; e < p_.size; ++e) queries_[e].part[v][lane] = queries[row * p_.size + e];
    }
    std::fill(mixed_.begin(), mixed_.end(), Row{});
    total_ = Row{};
    // Finite, so that a block of keys that a query does not see yields no NaN.
    for (Floats& peak : peak_.part) peak = all(-1e30f);
  }

  // Lists every slot that a query of the tile may see.
  int64_t list_seen() {
    const Range own = range_of(slot_), earliest = range_of(earliest_);
    int64_t count = 0;
    for (int64_t s = 0; s < p_.slots; ++s) {
      const int32_t since = p_.since[s], until = p_.until[s], position = p_.positions[s];
      if (until > own.least && since <= own.most && position >= earliest.least) {
        const bool by_all = until > own.most && since <= own.least && position >= earliest.most;
        seen_[count++] = {static_cast<int32_t>(s), by_all};
      }
    }
    return count;
  }

  void add_block(int64_t head, const Seen* seen, int64_t count) {
    const float *keys[kBlock], *values[kBlock];
    for (int64_t k = 0; k < kBlock; ++k) {
      const int64_t at = (head * p_.slots + seen[std::min(k, count - 1)].slot) * p_.size;
      keys[k] = p_.keys + at, values[k] = p_.values + at;
    }
    Row scores[kBlock] = {};
    for (int64_t k = 0; k < count; k += kAtOnce) {
      const auto key = [own = keys + k](int i, int64_t e) { return own[i][e]; };
      add_products<kAtOnce>(scores + k, queries_.data(), p_.size, key);
    }
    for (int v = 0; v < kVectors; ++v) weigh(scores, v, seen, count);
    int64_t e = 0;
    const auto value = [&](int i, int64_t k) { return (values[k] + e)[i]; };
    for (; e + kAtOnce <= p_.size; e += kAtOnce) {
      add_products<kAtOnce>(&mixed_[e], scores, count, value);
    }
    for (; e < p_.size; ++e) add_products<1>(&mixed_[e], scores, count, value);
  }

  // Turns one vector's scores into weights, and brings its sums so far to their new peak.
  void weigh(Row* scores, int v, const Seen* seen, int64_t count) {
    Floats peak = peak_.part[v], total = {};
    for (int64_t k = 0; k < count; ++k) {
      Floats& score = scores[k].part[v];
      if (p_.cap > 0) score = capped(score, p_.cap);
      if (const int32_t s = seen[k].slot; !seen[k].by_all) {
        const Ints visible = (p_.since[s] <= slot_[v]) & (slot_[v] < p_.until[s]) &
                             (p_.positions[s] >= earliest_[v]);
        score = visible ? score : all(-INFINITY);
      }
      peak = score > peak ? score : peak;
    }
    for (int64_t k = 0; k < count; ++k) {
      total += scores[k].part[v] = exp_of(scores[k].part[v] - peak);
    }
    const Floats kept = exp_of(peak_.part[v] - peak);
    for (Row& mixed : mixed_) mixed.part[v] *= kept;
    total_.part[v] = kept * total_.part[v] + total;
    peak_.part[v] = peak;
  }

  void store(float* mixed, float* log_sums, int64_t rows) {
    for (Row& sums : mixed_) {
      for (int v = 0; v < kVectors; ++v) sums.part[v] /= total_.part[v];
    }
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t v = row / kLanes, lane = row % kLanes;
      for (int64_t e = 0; e < p_.size; ++e) mixed[row * p_.size + e] = mixed_[e].part[v][lane];
      log_sums[row] = peak_.part[v][lane] + std::log(total_.part[v][lane]);
    }
  }

  const Problem p_;
  std::vector<Seen> seen_;
  std::vector<Row> queries_, mixed_;
  Ints slot_[kVectors], earliest_[kVectors];
  Row peak_, total_;
};

using Numbers = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;

// XLA's threads take tiles in turn, and the last to finish tells XLA.
ffi::Future attend(ffi::ThreadPool pool, Numbers queries, Numbers keys, Numbers values,
                   Indices slot, Indices earliest, Indices positions, Indices since, Indices until,
                   float cap, ffi::Result<Numbers> mixed, ffi::Result<Numbers> log_sums) {
  const auto shape = queries.dimensions();
  const Problem problem = {
      queries.typed_data(), keys.typed_data(), values.typed_data(),
      slot.typed_data(), earliest.typed_data(),
      positions.typed_data(), since.typed_data(), until.typed_data(),
      mixed->typed_data(), log_sums->typed_data(),
      shape[0], shape[1] * shape[2], shape[2], keys.dimensions()[1], shape[3], cap};
  const int64_t by_head = (problem.rows + kTile - 1) / kTile, tiles = problem.heads * by_head;
  const int64_t threads = std::max<int64_t>(std::min<int64_t>(pool.num_threads(), tiles), 1);
  const auto next = std::make_shared<std::atomic<int64_t>>(0);
  ffi::CountDownPromise working(threads);
  ffi::Future finished(working);
  auto work = [=]() mutable {
    Tile tile(problem);
    for (int64_t at; (at = (*next)++) < tiles;) tile.attend(at / by_head, at % by_head * kTile);
    working.CountDown();
  };
  for (int64_t other = 1; other < threads; ++other) pool.Schedule(decltype(work)(work));
  work();
  return finished;
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    TreeAttention, attend,
    ffi::Ffi::Bind()
        .Ctx<ffi::ThreadPool>()
        .Arg<Numbers>().Arg<Numbers>().Arg<Numbers>()
        .Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>()
        .Attr<float>("cap")
        .Ret<Numbers>().Ret<Numbers>());
