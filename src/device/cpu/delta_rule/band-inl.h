// The recurrence of DeltaRule on a band of one head's matrix, and how its inputs are prepared.
#if defined(SHARDLM_CPU_DELTA_RULE_BAND_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_DELTA_RULE_BAND_INL_H
#undef SHARDLM_CPU_DELTA_RULE_BAND_INL_H
#else
#define SHARDLM_CPU_DELTA_RULE_BAND_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "device/cpu/matmul/lookahead.h"
#include "device/cpu/vectors-inl.h"
#include "device/ops/delta_rule.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr int64_t band_columns = StateShape::band_columns;

struct Control {
  // The part of the matrix that outlasts the token.
  float kept;
  float strength;
};

inline double log_kept(double step, double rate) {
  return -rate * (std::max(step, 0.0) + std::log1p(std::exp(-std::abs(step))));
}

// In f64, so that hosts with unlike C libraries round to the same f32. The step has its bias.
inline Control control_of(double strength, double step, double rate) {
  // What is less would soon leave subnormal numbers in the state, which are slow.
  const double exponent = log_kept(step, rate);
  return {.kept = exponent < -40 ? 0 : static_cast<float>(std::exp(exponent)),
          .strength = static_cast<float>(1 / (1 + std::exp(-strength)))};
}

// Returns what they were multiplied by. `count` is whole vectors.
inline float scale_to_length(float length, float* values, int64_t count) {
  Vector squares = splat(0);
  for (int64_t index = 0; index < count; index += lanes) {
    squares = hn::MulAdd(load(values + index), load(values + index), squares);
  }
  const float factor = length / std::sqrt(hn::ReduceSum(floats, squares) + 1e-6F);
  for (int64_t index = 0; index < count; index += lanes) {
    store(hn::Mul(load(values + index), splat(factor)), values + index);
  }
  return factor;
}

struct BandWork {
  // A row of band_columns for each of the key's elements.
  float* band;
  int64_t key_dim;
  int64_t tokens;
  const Control* controls;
  const float* queries;
  const float* keys;
  int64_t key_stride;
  // They become the outputs.
  float* values;
  int64_t value_stride;
};

// Two vectors of columns at a time leave registers for everything on any processor.
constexpr int band_vectors = 2;
// In generation, the first pass over a band waits for memory.
constexpr int64_t rows_ahead = 64;

// Each pass over the band updates it for one token, and from the new values sums both that token's
// output and what the next token's key recalls. Every sum takes the rows in order.
inline void advance_columns(const BandWork& work, int64_t column) {
  float* const band = work.band + column;
  const int64_t rows = work.key_dim;
  Vector recalled[band_vectors]{splat(0), splat(0)};
  for (int64_t row = 0; row < rows; ++row) {
    for (int vector = 0; vector < band_vectors; ++vector) {
      fetch_line(reinterpret_cast<const std::byte*>(band + ((row + rows_ahead) * band_columns) +
                                                    (vector * lanes)));
      recalled[vector] = hn::MulAdd(load(band + (row * band_columns) + (vector * lanes)),
                                    splat(work.keys[row]), recalled[vector]);
    }
  }

  for (int64_t token = 0; token < work.tokens; ++token) {
    const float* query = work.queries + (token * work.key_stride);
    const float* key = work.keys + (token * work.key_stride);
    const float* next_key = token + 1 < work.tokens ? key + work.key_stride : key;
    float* values = work.values + (token * work.value_stride) + column;
    const Vector kept = splat(work.controls[token].kept);
    Vector change[band_vectors];
    Vector output[band_vectors];
    for (int vector = 0; vector < band_vectors; ++vector) {
      change[vector] =
          hn::Mul(hn::NegMulAdd(recalled[vector], kept, load(values + (vector * lanes))),
                  splat(work.controls[token].strength));
      output[vector] = recalled[vector] = splat(0);
    }
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; ++row) {
      const Vector own = splat(key[row]);
      const Vector asked = splat(query[row]);
      const Vector next = splat(next_key[row]);
      for (int vector = 0; vector < band_vectors; ++vector) {
        float* place = band + (row * band_columns) + (vector * lanes);
        const Vector element = hn::MulAdd(own, change[vector], hn::Mul(load(place), kept));
        store(element, place);
        output[vector] = hn::MulAdd(element, asked, output[vector]);
        recalled[vector] = hn::MulAdd(element, next, recalled[vector]);
      }
    }
    for (int vector = 0; vector < band_vectors; ++vector) {
      store(output[vector], values + (vector * lanes));
    }
  }
}

inline void advance_band(const BandWork& work) {
  for (int64_t column = 0; column < band_columns; column += band_vectors * lanes) {
    advance_columns(work, column);
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
