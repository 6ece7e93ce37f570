// The experts' products on every device, against Linear on each expert's own rows.
#include <cmath>
#include <map>
#include <vector>

#include "unit/device/coded_matrices.h"
#include "unit/device/experts.h"
#include "unit/device/reference.h"

namespace shardlm::test {
namespace {

constexpr auto formats = {WeightFormat::f32, WeightFormat::bf16, WeightFormat::q8, WeightFormat::q6,
                          WeightFormat::q4};
constexpr double largest_weight = 0.1;

// What two orders of one sum may differ by, with inputs no larger than one.
double sum_error(int64_t columns) {
  return f32_error * largest_weight * static_cast<double>(columns);
}

struct Sizes {
  int64_t tokens;
  int64_t experts;
  int64_t outputs;
  int64_t columns;
};

enum class Product { up, down };

// Experts as a model has them, evenly spaced in one piece of memory. With `mixes`, some change the
// format or skip a place.
struct Experts {
  Experts(Rig& rig, const Bank& bank, MatrixShape shape, Product product, bool mixes,
          Random& random) {
    // Those that read one input do.
    const bool share_scales = product == Product::up;
    const int64_t count = bank.choices.bounds.columns - 1;
    const int64_t step = MatrixShape{shape.outputs, round_up(shape.columns, 256), {}, true}.bytes();
    std::byte* memory = rig.allocate((mixes ? 2 : 1) * count * step, MemoryUse::dense);
    Values scales(count, shape.columns);
    std::ranges::generate(scales.cells, [&] { return random.real(0.7, 1.4); });
    const Tensor all_scales = rig.input(scales, DType::f32, any_layout(random));
    const bool has_scales = random.coin();
    for (int64_t expert = 0; expert < count; ++expert, memory += step) {
      if (mixes && random.coin()) shape.format = random.pick(formats);
      if (mixes && random.between(0, 3) == 0) memory += step;
      if (is_coded(shape.format)) {
        matrices.push_back({shape, memory});
        upload(rig, coded[expert] = random_coded(shape, random), matrices.back(), random);
        rows.emplace_back();
        continue;
      }
      const float* own_scales = all_scales.row<float>(share_scales ? 0 : expert);
      matrices.push_back(
          {shape, memory, has_scales && is_quantized(shape.format) ? own_scales : nullptr});
      rows.push_back(random.values(shape.rows(), shape.columns, largest_weight));
      std::vector<float> floats(rows.back().cells.begin(), rows.back().cells.end());
      rig.queue().upload_rows(Tensor::dense(floats.data(), DType::f32, shape.rows(), shape.columns),
                              matrices.back(), 0);
    }
  }

  // A copy of an expert's matrix.
  Matrix ungated(Rig& rig, int64_t expert, Random& random) const {
    const Matrix& matrix = matrices[expert];
    const MatrixShape shape{matrix.shape.rows(), matrix.shape.columns, matrix.shape.format};
    if (is_coded(shape.format)) return upload(rig, {shape, coded.at(expert).words}, random);
    return rig.matrix(shape, rows[expert], DType::f32, random, matrix.column_scales);
  }

  std::vector<Matrix> matrices;
  std::vector<Values> rows;
  std::map<int64_t, CodedValues> coded;
};

// Each choice's sums ahead of any activation, from a row of `inputs` for each.
Values sums_by_linear(Rig& rig, const Bank& bank, const Experts& experts, const Values& inputs,
                      const Norm& norm, Random& random) {
  Values sums;
  for (int64_t first = 0, end = 0; first < inputs.rows; first = end) {
    const int64_t expert = bank.list[first].expert;
    const Matrix ungated = experts.ungated(rig, expert, random);
    // For many tokens, a GPU's Linear rounds a coded format in another way than its experts do.
    const int64_t last =
        is_coded(ungated.shape.format) ? std::min(first + 16, inputs.rows) : inputs.rows;
    while (end < last && bank.list[end].expert == expert) {
      ++end;
    }
    const Linear kernel{
        .input = rig.input(inputs.slice_rows({first, end}), DType::f32, Layout::dense),
        .norm = norm,
        .weights = ungated,
        .output = rig.output(end - first, ungated.shape.outputs, DType::f32, Layout::dense)};
    rig.queue().run(kernel);
    sums.append_rows(rig.read(kernel.output));
  }
  return sums;
}

void check_up(Rig& rig, const Bank& bank, const MatrixShape& shape, bool mixes, Random& random) {
  const Experts experts(rig, bank, shape, Product::up, mixes, random);
  const Layout layout = any_layout(random);
  const DType input_dtype = any_narrow(random);
  const Values input = rounded(random.values(bank.tokens, shape.columns), input_dtype);
  const NormValues norm{NormKind::rms, 1e-5F, random.values(1, shape.columns, 0.7)};
  const ExpertsUp kernel{
      .input = rig.input(input, input_dtype, layout),
      .norm = input_dtype == DType::f32 ? rig.input(norm, layout) : Norm{},
      .weights = experts.matrices,
      .activation = Activation::silu,
      .choices = bank.choices,
      .output = rig.output(std::ssize(bank.list), shape.outputs, any_narrow(random), layout)};
  rig.queue().run(kernel);

  Values chosen;
  for (const Choice& choice : bank.list) {
    chosen.append_rows(input.slice_rows({choice.token, choice.token + 1}));
  }
  const Values sums = sums_by_linear(rig, bank, experts, chosen, kernel.norm, random);
  const double error = sum_error(shape.columns);
  Estimates expected(sums.rows, shape.outputs);
  for (int64_t row = 0; row < sums.rows; ++row) {
    for (int64_t column = 0; column < shape.outputs; ++column) {
      const Estimate activated{activate(Activation::silu, sums[row][column]), error};
      expected[row][column] =
          shape.gated ? product(activated, {sums[row][shape.outputs + column], error}) : activated;
    }
  }
  EXPECT_TRUE(within(rig.read(kernel.output), rounded_to(kernel.output.dtype, expected)));
}

void check_down(Rig& rig, const Bank& bank, const MatrixShape& shape, bool mixes, Random& random) {
  const Experts experts(rig, bank, shape, Product::down, mixes, random);
  const Layout layout = any_layout(random);
  const DType input_dtype = any_narrow(random);
  const Values input = rounded(random.values(std::ssize(bank.list), shape.columns), input_dtype);
  const Values previous = random.values(bank.tokens, shape.outputs);
  const ExpertsDown kernel{
      .input = rig.input(input, input_dtype, layout),
      .weights = experts.matrices,
      .choices = bank.choices,
      .output = rig.output(previous, bank.tokens, shape.outputs, DType::f32, layout)};
  rig.queue().run(kernel);

  const Values sums = sums_by_linear(rig, bank, experts, input, {}, random);
  Estimates expected(bank.tokens, shape.outputs);
  std::ranges::transform(previous.cells, expected.cells.begin(),
                         [](double value) { return Estimate{value, f32_error}; });
  for (int64_t row = 0; row < sums.rows; ++row) {
    const auto& [expert, token, weight] = bank.list[row];
    for (int64_t column = 0; column < shape.outputs; ++column) {
      expected[token][column].value += weight * sums[row][column];
      expected[token][column].error += weight * sum_error(shape.columns);
    }
  }
  EXPECT_TRUE(within(rig.read(kernel.output), expected));
}

void check_both(Rig& rig, const Bank& bank, const Sizes& sizes, WeightFormat format, bool mixes,
                Random& random) {
  SCOPED_TRACE(testing::Message() << sizes.tokens << " tokens, " << sizes.experts << " experts of "
                                  << sizes.outputs << " x " << sizes.columns << " in "
                                  << name_of(format));
  check_up(rig, bank, {sizes.outputs, sizes.columns, format, true}, mixes, random);
  check_down(rig, bank, {sizes.outputs, sizes.columns, format}, mixes, random);
}

TEST_P(Kernels, ExpertsGiveTheSumsOfLinearForFewTokens) {
  for (const WeightFormat format : formats) {
    for (const int64_t tokens : {1, 2, 11}) {
      with_seeds_twice(tokens == 1 ? 8 : 4, [&](Random& random) {
        const Sizes sizes{tokens, random.between(1, 6), awkward_size(sized(300, 80), random),
                          awkward_size(sized(1200, 300), random)};
        const Bank bank = Bank::at_random(rig(), tokens, sizes.experts, random);
        check_both(rig(), bank, sizes, format, random.between(0, 3) == 0, random);
      });
    }
  }
}

TEST_P(Kernels, ExpertsGiveTheSumsOfLinearForManyTokens) {
  for (const WeightFormat format : formats) {
    for (const int64_t tokens : {int64_t{30}, int64_t{70}, sized(700, 170)}) {
      with_seeds(3, [&](Random& random) {
        const Sizes sizes{tokens, random.between(1, sized(6, 3)),
                          awkward_size(sized(300, tokens == 30 ? 150 : 40), random),
                          awkward_size(sized(700, tokens == 30 ? 300 : 70), random)};
        const Bank bank = Bank::at_random(rig(), tokens, sizes.experts, random);
        check_both(rig(), bank, sizes, format, random.between(0, 3) == 0, random);
      });
    }
  }
}

TEST_P(Kernels, ExpertsInCodedFormatsAndF16GiveTheSumsOfLinear) {
  std::vector<WeightFormat> own_formats = coded_formats();
  own_formats.push_back(WeightFormat::f16);
  for (const WeightFormat format : own_formats) {
    for (const bool is_lone : {true, false}) {
      with_seeds(3, [&](Random& random) {
        const int64_t tokens = is_lone ? 1 : random.pick<int64_t>({2, 11, sized(150, 20)});
        const Sizes sizes{tokens, random.between(1, sized(6, 3)),
                          awkward_size(sized(100, 20), random),
                          any_coded_columns(format, sized(1280, 512), random)};
        const Bank bank = Bank::at_random(rig(), tokens, sizes.experts, random);
        check_both(rig(), bank, sizes, format, random.between(0, 3) == 0, random);
      });
    }
  }
}

TEST_P(Kernels, ExpertsAreFoundAmongMany) {
  for (const int64_t tokens : {int64_t{1}, int64_t{3}, sized(600, 4)}) {
    with_seed([&](Random& random) {
      const Sizes sizes{tokens, 300, sized(40, 5), sized(72, 8)};
      const Bank bank(rig(), {.shared = 1, .chosen = sized(8, 4)},
                      random.values(tokens, sizes.experts), {0, sizes.experts});
      check_both(rig(), bank, sizes, WeightFormat::bf16, /*mixes=*/false, random);
    });
  }
}

TEST_P(Kernels, ExpertsTakeLongRowsAndManyOutputs) {
  for (const WeightFormat format : {WeightFormat::bf16, WeightFormat::q4}) {
    for (const int64_t tokens : {int64_t{1}, sized(40, 2)}) {
      with_seed([&](Random& random) {
        const Bank bank(rig(), {.chosen = 2}, random.values(tokens, 2), {0, 2});
        check_up(rig(), bank, {sized(70, 3), 4200, format}, /*mixes=*/false, random);
        check_down(rig(), bank, {sized(2100, 1030), sized(768, 8), format}, /*mixes=*/false,
                   random);
      });
    }
  }
}

// Speculation counts on it.
TEST_P(Kernels, ExpertsGiveATokenItsOwnBitsInAStepOfUpToSixteen) {
  std::vector all_formats(formats);
  all_formats.insert(all_formats.end(), {WeightFormat::q4_k, WeightFormat::q8_0});
  for (const WeightFormat format : all_formats) {
    with_seed([&](Random& random) {
      constexpr int64_t tokens = 16;
      constexpr Route route{.shared = 1, .chosen = 2};
      const int64_t hidden = is_coded(format) ? sized(768, 256) : sized(600, 40);
      const int64_t width = is_coded(format) ? 256 : sized(300, 24);
      const Values scores = random.values(tokens, 4);
      const Values residual = random.values(tokens, hidden);
      const Bank all(rig(), route, scores, {0, 4});
      const Experts up(rig(), all, {width, hidden, format, true}, Product::up, /*mixes=*/false,
                       random);
      const Experts down(rig(), all, {hidden, width, format}, Product::down, /*mixes=*/false,
                         random);
      const Norm norm =
          rig().input(NormValues{NormKind::rms, 1e-5F, random.values(1, hidden)}, Layout::dense);
      const auto step = [&](Range rows) {
        const Choices choices = run_route(rig(), route, scores.slice_rows(rows), Layout::dense);
        const Tensor sums =
            rig().output(residual.slice_rows(rows), rows.size(), hidden, DType::f32, Layout::dense);
        const Tensor values = rig().output(3 * rows.size(), width, DType::f32, Layout::dense);
        rig().queue().run(ExpertsUp{sums, norm, up.matrices, Activation::silu, choices, values});
        rig().queue().run(ExpertsDown{values, down.matrices, choices, sums});
        return rig().read(sums);
      };
      const Values together = step({0, tokens});
      for (const Range rows : {Range{0, 1}, Range{15, 16}, Range{3, 8}}) {
        EXPECT_TRUE(same_bits(step(rows), together.slice_rows(rows))) << name_of(format);
      }
    });
  }
}

}  // namespace
}  // namespace shardlm::test
