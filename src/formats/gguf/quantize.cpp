// Rounds values to the types that an export writes. Each group's step is searched for the least
// squared error, in which large weights count for more, as they matter more to a model.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "formats/gguf/blocks.h"

namespace shardlm::gguf {
namespace {

// A value is `step * level + base`.
struct Grid {
  float step = 0;
  float base = 0;
  int lowest = 0;
  int highest = 0;

  float nearest(float value) const {
    constexpr float rounder = 0x1.8p23F;
    const float exact = (value - base) * (std::abs(step) > 1e-30F ? 1 / step : 0);
    return std::min(std::max(exact, static_cast<float>(lowest)), static_cast<float>(highest)) +
           rounder - rounder;
  }
  int level(float value, float dither = 0) const {
    return static_cast<int>(nearest(value + (dither * step)));
  }
};

template <size_t Count>
class Group {
 public:
  explicit Group(const float* values) : values_(values, Count) {
    const float usual =
        std::sqrt(sum_of([&](size_t at) { return values[at] * values[at]; }) / Count);
    for (size_t at = 0; at < Count; ++at) {
      weights_[at] = usual + std::abs(values[at]);
    }
  }

  float error(const Grid& grid) const {
    return sum_of([&](size_t at) {
      const float miss = (grid.step * grid.nearest(values_[at])) + grid.base - values_[at];
      return weights_[at] * miss * miss;
    });
  }

  // The extreme value goes near the lowest level, which reaches further than the highest.
  Grid symmetric_grid(int lowest, int highest) const {
    const float extreme =
        *std::ranges::max_element(values_, {}, [](float value) { return std::abs(value); });
    return best_of([&](float slack) {
      Grid grid{extreme / (static_cast<float>(lowest) + slack), 0, lowest, highest};
      const Moments sums = moments(grid);
      if (sums.squares > 0) grid.step = sums.products / sums.squares;
      return grid;
    });
  }

  // Its base is not above zero.
  Grid shifted_grid(int highest) const {
    const float least = std::min(0.0F, std::ranges::min(values_));
    const float range = std::ranges::max(values_) - least;
    const float total = sum_of([&](size_t at) { return weights_[at]; });
    const float values = sum_of([&](size_t at) { return weights_[at] * values_[at]; });
    return best_of([&](float slack) {
      Grid grid{range / (static_cast<float>(highest) + slack), least, 0, highest};
      const Moments sums = moments(grid);
      const float determinant = (total * sums.squares) - (sums.levels * sums.levels);
      if (determinant <= 0) return grid;
      grid.base =
          std::min(0.0F, ((sums.squares * values) - (sums.levels * sums.products)) / determinant);
      grid.step = std::max(0.0F, (sums.products - (grid.base * sums.levels)) / sums.squares);
      return grid;
    });
  }

 private:
  struct Moments {
    float levels, squares, products;
  };

  // In eight sums, which the compiler can keep in vectors.
  template <class Term>
  static float sum_of(const Term& term) {
    std::array<float, 8> sums{};
    for (size_t first = 0; first < Count; first += sums.size()) {
      for (size_t lane = 0; lane < sums.size(); ++lane) {
        sums[lane] += term(first + lane);
      }
    }
    return std::accumulate(sums.begin(), sums.end(), 0.0F);
  }

  Moments moments(const Grid& grid) const {
    std::array<float, Count> levels{};
    for (size_t at = 0; at < Count; ++at) {
      levels[at] = grid.nearest(values_[at]);
    }
    return {sum_of([&](size_t at) { return weights_[at] * levels[at]; }),
            sum_of([&](size_t at) { return weights_[at] * levels[at] * levels[at]; }),
            sum_of([&](size_t at) { return weights_[at] * levels[at] * values_[at]; })};
  }

  template <class Fit>
  Grid best_of(const Fit& fit) const {
    Grid best = fit(0);
    float least = error(best);
    for (const float slack : {-1.0F, -0.75F, -0.5F, -0.25F, 0.25F, 0.5F, 0.75F, 1.0F}) {
      const Grid grid = fit(slack);
      if (const float own = error(grid); own < least) {
        least = own;
        best = grid;
      }
    }
    return best;
  }

  std::span<const float, Count> values_;
  std::array<float, Count> weights_{};
};

// Returns it as it was stored.
float put_half(float value, uint8_t* target) {
  const uint16_t bits = f16_from_float(value);
  std::memcpy(target, &bits, sizeof(bits));
  return float_from_f16(bits);
}

void quantize_q8_0(const float* values, const float* dither, uint8_t* block) {
  float largest = 0;
  for (int column = 0; column < 32; ++column) {
    largest = std::max(largest, std::abs(values[column]));
  }
  const Grid grid{put_half(largest / 127, block), 0, -127, 127};
  for (int column = 0; column < 32; ++column) {
    block[2 + column] = static_cast<uint8_t>(grid.level(values[column], dither[column]));
  }
}

void quantize_q5_0(const float* values, const float* dither, uint8_t* block) {
  Grid grid = Group<32>(values).symmetric_grid(-16, 15);
  grid.step = put_half(grid.step, block);
  for (int column = 0; column < 32; ++column) {
    const int code = grid.level(values[column], dither[column]) + 16;
    block[2 + (column / 8)] |= (code >> 4) << (column % 8);
    block[6 + (column % 16)] |= (code & 15) << (column / 16 * 4);
  }
}

void quantize_q6_k(const float* values, const float* dither, uint8_t* block) {
  std::array<float, 16> steps{};
  for (size_t group = 0; group < steps.size(); ++group) {
    steps[group] = Group<16>(values + (16 * group)).symmetric_grid(-32, 31).step;
  }
  const float extreme =
      *std::ranges::max_element(steps, {}, [](float step) { return std::abs(step); });
  const Grid factors{put_half(extreme / -128, block + 208), 0, -128, 127};
  for (int group = 0; group < 16; ++group) {
    block[192 + group] = static_cast<uint8_t>(factors.level(steps[group]));
    const Grid grid{factors.step * factors.nearest(steps[group]), 0, -32, 31};
    for (int column = 16 * group; column < 16 * (group + 1); ++column) {
      const int code = grid.level(values[column], dither[column]) + 32;
      block[(column / 128 * 64) + (column % 64)] |= (code & 15) << (column / 64 % 2 * 4);
      block[128 + (column / 128 * 32) + (column % 32)] |= (code >> 4) << (column / 32 % 4 * 2);
    }
  }
}

void put_six_bits(int factor, int is_minimum, int group, uint8_t* block) {
  const int early = 4 + (4 * is_minimum) + (group % 4);
  block[early] |= group < 4 ? factor : factor >> 4 << 6;
  if (group >= 4) block[8 + group] |= (factor & 15) << (4 * is_minimum);
}

void quantize_q4_k(const float* values, const float* dither, uint8_t* block) {
  std::array<Grid, 8> fitted;
  for (size_t group = 0; group < fitted.size(); ++group) {
    fitted[group] = Group<32>(values + (32 * group)).shifted_grid(15);
  }
  const Grid steps{put_half(std::ranges::max(fitted, {}, &Grid::step).step / 63, block), 0, 0, 63};
  const Grid bases{put_half(std::ranges::min(fitted, {}, &Grid::base).base / -63, block + 2), 0, 0,
                   63};
  for (int group = 0; group < 8; ++group, values += 32, dither += 32) {
    const auto grid_of = [&](int step, int base) {
      return Grid{steps.step * static_cast<float>(step), -bases.step * static_cast<float>(base), 0,
                  15};
    };
    // Each factor is rounded down or up, whichever leaves the least error.
    const Group<32> own(values);
    std::pair<int, int> best;
    float least = INFINITY;
    for (const float step_bias : {-0.5F, 0.5F}) {
      for (const float base_bias : {-0.5F, 0.5F}) {
        const int step = steps.level(fitted[group].step + (step_bias * steps.step));
        const int base = bases.level((base_bias * bases.step) - fitted[group].base);
        if (const float error = own.error(grid_of(step, base)); error < least) {
          least = error;
          best = {step, base};
        }
      }
    }
    put_six_bits(best.first, 0, group, block);
    put_six_bits(best.second, 1, group, block);
    const Grid grid = grid_of(best.first, best.second);
    for (int column = 0; column < 32; ++column) {
      block[16 + (group / 2 * 32) + column] |= grid.level(values[column], dither[column])
                                               << (group % 2 * 4);
    }
  }
}

}  // namespace

void quantize(Type type, std::span<const float> values, std::span<const float> dither,
              std::byte* blocks) {
  const TypeTraits& traits = traits_of(type);
  if (type == Type::f32) {
    std::ranges::copy(std::as_bytes(values), blocks);
    return;
  }
  if (traits.element) {
    for (const float value : values) {
      const uint16_t bits = type == Type::f16 ? f16_from_float(value) : bf16_from_float(value);
      std::memcpy(blocks, &bits, sizeof(bits));
      blocks += sizeof(bits);
    }
    return;
  }
  static constexpr std::array<float, 256> none{};
  auto* block = reinterpret_cast<uint8_t*>(blocks);
  std::fill_n(block, traits.row_bytes(std::ssize(values)), 0);
  for (size_t first = 0; first < values.size(); first += traits.block_columns) {
    const float* own = dither.empty() ? none.data() : &dither[first];
    switch (type) {
      case Type::q8_0:
        quantize_q8_0(&values[first], own, block);
        break;
      case Type::q5_0:
        quantize_q5_0(&values[first], own, block);
        break;
      case Type::q6_k:
        quantize_q6_k(&values[first], own, block);
        break;
      default:
        invariant(type == Type::q4_k, "an export writes only some types");
        quantize_q4_k(&values[first], own, block);
    }
    block += traits.block_bytes;
  }
}

}  // namespace shardlm::gguf
