// The passes of DeltaScan and its gradient over one head of one sequence. No state is kept for any
// token: each pass runs its recurrence afresh, on a band that stays in the first-level cache.
//
// With a = kept, b = strength, and D the gradient of the state before a token's own change:
//
//   error = value - a key . S      change = b error      S = a S + key (x) change
//   D = a' D + query (x) d_output - key (x) d_value      with the next token's a'
//
// A sum is cheap only down a band's rows. So sums over the keys' dimension have the values' in the
// lanes, and the other sums take passes of their own on the transposed matrix.
#include <algorithm>
#include <array>

#include "device/cpu/delta_rule/band-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

constexpr int64_t sweep_columns = band_vectors * lanes;
using BandRow = Vector[band_vectors];

// A row for each token, padded with zeros to whole bands.
struct TokenRows {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t token) const { return data + (token * stride); }
};

// `count` is whole vectors.
HWY_INLINE float dot_of(const float* left, const float* right, int64_t count) {
  Vector sum = splat(0);
  for (int64_t index = 0; index < count; index += lanes) {
    sum = hn::MulAdd(load(left + index), load(right + index), sum);
  }
  return hn::ReduceSum(floats, sum);
}

class Band {
 public:
  explicit Band(int64_t rows) : rows_(rows) { std::fill_n(values_, rows * sweep_columns, 0.0F); }

  // band = kept * band + the sum of down[i] (x) across[i]; then sums[j] = readers[j] . band
  template <size_t Terms, size_t Sums>
  HWY_INLINE void sweep(float kept, const std::array<const float*, Terms> down,
                        const BandRow (&across)[Terms],
                        const std::array<const float*, Sums> readers, BandRow (&sums)[Sums]) {
    const Vector factor = splat(kept);
#pragma GCC unroll 4
    for (size_t index = 0; index < Sums * band_vectors; ++index) {
      sums[index / band_vectors][index % band_vectors] = splat(0);
    }
    const int64_t rows = rows_;
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; ++row) {
      float* place = values_ + (row * sweep_columns);
      BandRow elements;
#pragma GCC unroll 2
      for (int vector = 0; vector < band_vectors; ++vector) {
        Vector& element = elements[vector] = hn::Mul(load(place + (vector * lanes)), factor);
#pragma GCC unroll 2
        for (size_t term = 0; term < Terms; ++term) {
          element = hn::MulAdd(splat(down[term][row]), across[term][vector], element);
        }
#pragma GCC unroll 2
        for (size_t sum = 0; sum < Sums; ++sum) {
          sums[sum][vector] = hn::MulAdd(splat(readers[sum][row]), element, sums[sum][vector]);
        }
      }
#pragma GCC unroll 2
      for (int vector = 0; vector < band_vectors; ++vector) {
        store(elements[vector], place + (vector * lanes));
      }
    }
    if (++sweeps_ % 32 == 0) flush();
  }

 private:
  // Where no gradient arrives, the band would decay into the subnormal numbers, which are slow.
  void flush() {
    for (int64_t index = 0; index < rows_ * sweep_columns; index += lanes) {
      const Vector value = load(values_ + index);
      store(hn::IfThenZeroElse(hn::Lt(hn::Abs(value), splat(1e-25F)), value), values_ + index);
    }
  }

  int64_t rows_;
  int64_t sweeps_ = 0;
  alignas(64) float values_[max_delta_dim * sweep_columns];
};

struct HeadInputs {
  int64_t tokens = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  TokenRows queries;
  TokenRows keys;
  Control* controls = nullptr;

  float kept_by_next(int64_t token) const {
    return token + 1 < tokens ? controls[token + 1].kept : 0;
  }
};

// The values become the errors.
inline void sweep_outputs(const HeadInputs head, TokenRows values, TokenRows outputs) {
  for (int64_t column = 0; column < values.stride; column += sweep_columns) {
    Band state(head.key_dim);
    BandRow sums[2]{{splat(0), splat(0)}, {splat(0), splat(0)}};
    auto& [output, recalled] = sums;
    for (int64_t token = 0; token < head.tokens; ++token) {
      const auto [kept, strength] = head.controls[token];
      BandRow change[1];
#pragma GCC unroll 2
      for (int vector = 0; vector < band_vectors; ++vector) {
        float* value = values[token] + column + (vector * lanes);
        const Vector error = hn::NegMulAdd(recalled[vector], splat(kept), load(value));
        store(error, value);
        change[0][vector] = hn::Mul(error, splat(strength));
      }
      const float* next_key = head.keys[std::min(token + 1, head.tokens - 1)];
      state.sweep<1, 2>(kept, {head.keys[token]}, change, {head.queries[token], next_key}, sums);
#pragma GCC unroll 2
      for (int vector = 0; vector < band_vectors; ++vector) {
        store(output[vector], outputs[token] + column + (vector * lanes));
      }
    }
  }
}

// `overlaps` has each token's query . key.
inline void sweep_change_gradients(const HeadInputs head, const float* overlaps,
                                   TokenRows output_gradients, TokenRows change_gradients) {
  for (int64_t column = 0; column < change_gradients.stride; column += sweep_columns) {
    Band gradient(head.key_dim);
    BandRow recalled[1]{{splat(0), splat(0)}};
    for (int64_t token = head.tokens - 1; token >= 0; --token) {
      const float kept = head.kept_by_next(token);
      BandRow across[2];
#pragma GCC unroll 2
      for (int vector = 0; vector < band_vectors; ++vector) {
        const int64_t first = column + (vector * lanes);
        across[0][vector] = load(output_gradients[token] + first);
        const Vector own = hn::MulAdd(across[0][vector], splat(overlaps[token]),
                                      hn::Mul(recalled[0][vector], splat(kept)));
        store(own, change_gradients[token] + first);
        across[1][vector] = hn::Mul(own, splat(-head.controls[token].strength));
      }
      gradient.sweep<2, 1>(kept, {head.queries[token], head.keys[token]}, across,
                           {head.keys[std::max<int64_t>(token - 1, 0)]}, recalled);
    }
  }
}

struct ValueSide {
  TokenRows changes;
  TokenRows output_gradients;
  TokenRows value_gradients;
};

// Adds D . change to the keys' gradients.
inline void sweep_written_keys(const HeadInputs head, const ValueSide side,
                               TokenRows key_gradients) {
  for (int64_t column = 0; column < key_gradients.stride; column += sweep_columns) {
    Band gradient(head.value_dim);
    for (int64_t token = head.tokens - 1; token >= 0; --token) {
      BandRow across[2];
#pragma GCC unroll 2
      for (int vector = 0; vector < band_vectors; ++vector) {
        across[0][vector] = load(head.queries[token] + column + (vector * lanes));
        across[1][vector] = hn::Neg(load(head.keys[token] + column + (vector * lanes)));
      }
      BandRow sums[1];
      gradient.sweep<2, 1>(head.kept_by_next(token),
                           {side.output_gradients[token], side.value_gradients[token]}, across,
                           {side.changes[token]}, sums);
#pragma GCC unroll 2
      for (int vector = 0; vector < band_vectors; ++vector) {
        float* target = key_gradients[token] + column + (vector * lanes);
        store(hn::Add(load(target), sums[0][vector]), target);
      }
    }
  }
}

// Makes S . d_output the queries' gradients, and takes S . d_value from the keys'.
inline void sweep_readers(const HeadInputs head, const ValueSide side, TokenRows query_gradients,
                          TokenRows key_gradients) {
  for (int64_t column = 0; column < key_gradients.stride; column += sweep_columns) {
    Band state(head.value_dim);
    for (int64_t token = 0; token < head.tokens; ++token) {
      const float* key = head.keys[token] + column;
      const BandRow across[1]{{load(key), load(key + lanes)}};
      BandRow sums[2];
      state.sweep<1, 2>(head.controls[token].kept, {side.changes[token]}, across,
                        {side.output_gradients[token], side.value_gradients[token]}, sums);
#pragma GCC unroll 2
      for (int vector = 0; vector < band_vectors; ++vector) {
        const int64_t first = column + (vector * lanes);
        store(sums[0][vector], query_gradients[token] + first);
        float* target = key_gradients[token] + first;
        store(hn::Sub(load(target), sums[1][vector]), target);
      }
    }
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
