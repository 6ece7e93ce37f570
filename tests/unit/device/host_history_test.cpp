// ConvolveRuns gives a sequence the same bits however it is cut, saved and taken back.
#include <cmath>
#include <vector>

#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

Estimates dilated_convolution(const Values& input, const Values& filters, int64_t dilation) {
  Estimates output(input.rows, input.columns);
  for (int64_t token = 0; token < input.rows; ++token) {
    for (int64_t channel = 0; channel < input.columns; ++channel) {
      double sum = 0;
      for (int64_t back = 0; back < filters.rows && back * dilation <= token; ++back) {
        sum +=
            input[token - (back * dilation)][channel] * filters[filters.rows - 1 - back][channel];
      }
      output[token][channel] = {sum / (1 + std::exp(-sum)),
                                f32_error * static_cast<double>(filters.rows)};
    }
  }
  return output;
}

class HistoryCase {
 public:
  HistoryCase(Rig& rig, Random& random)
      : shape{awkward_size(700, random), random.pick<int64_t>({1, 2, 4, max_taps}),
              random.between(1, 4)},
        filters(random.values(shape.taps, shape.channels)),
        input(random.values(random.between(2, 40), shape.channels)),
        rig_(rig),
        random_(random),
        slots_(rig.allocate(4 * shape.slot_bytes(), MemoryUse::dense)) {}

  // In one step with another sequence, which has the last slot.
  Values run(const Values& own, const StateRun& slots) {
    Values rows = random_.values(2, shape.channels);
    rows.append_rows(own);
    Values runs = row_of({0, 2, 0, 0});
    runs.append_rows(row_of({2, own.rows, 0, 0}));
    Values states = row_of({no_slot, 3, no_slot, 0, 0, 0});
    states.append_rows(row_of({slots.source, slots.target, slots.saved, slots.saved_after,
                               slots.replayed, slots.tentative}));
    const Tensor output = rig_.output(rows.rows, rows.columns, DType::f32, any_layout(random_));
    rig_.queue().run(ConvolveRuns{rig_.input(rows, DType::f32, any_layout(random_)),
                                  rig_.input(filters, DType::f32, any_layout(random_)),
                                  Activation::silu,
                                  rig_.input(runs, DType::i32, Layout::dense),
                                  rig_.input(states, DType::i32, Layout::dense),
                                  {shape, slots_},
                                  output});
    return rig_.read(output).slice_rows({2, rows.rows});
  }

  HistoryShape shape;
  Values filters;
  Values input;

 private:
  Rig& rig_;
  Random& random_;
  std::byte* slots_;
};

TEST_P(HostKernels, ADilatedConvolutionIsRightAndGoesOnFromASavedHistory) {
  with_seeds_twice(16, [&](Random& random) {
    HistoryCase test(rig(), random);
    const auto saved_after = static_cast<int32_t>(random.between(1, test.input.rows - 1));
    const Values whole = test.run(test.input, {.saved = 1, .saved_after = saved_after});
    EXPECT_TRUE(within(whole, dilated_convolution(test.input, test.filters, test.shape.dilation)));
    const Range rest{saved_after, test.input.rows};
    EXPECT_TRUE(same_bits(test.run(test.input.slice_rows(rest), {.source = 1, .target = 2}),
                          whole.slice_rows(rest)));
  });
}

TEST_P(HostKernels, ADilatedConvolutionForgetsTheDraftsThatAreTakenBack) {
  with_seeds(16, [&](Random& random) {
    HistoryCase test(rig(), random);
    const Values whole = test.run(test.input, {});
    StateRun slots;
    for (const Range piece : random.pieces(test.input.rows, 6)) {
      const int64_t right = random.between(0, piece.size() - 1);
      const int64_t wrong = random.between(0, max_tentative_tokens - right);
      Values rows = test.input.slice_rows(piece);
      rows.append_rows(random.values(wrong, rows.columns));
      slots.tentative = static_cast<int32_t>(right + wrong);
      EXPECT_TRUE(
          same_bits(test.run(rows, slots).slice_rows({0, piece.size()}), whole.slice_rows(piece)));
      slots = {.source = 0, .replayed = static_cast<int32_t>(right)};
    }
  });
}

}  // namespace
}  // namespace shardlm::test
