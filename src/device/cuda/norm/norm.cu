// Training's norms and their gradients. A team takes one group of a row at a time, in several
// passes, of which only the first goes past the caches.
#include "device/cuda/launchers.h"
#include "device/cuda/packs.h"
#include "device/cuda/rows/column_sums.h"
#include "device/cuda/team.h"

namespace shardlm::gpu {

// How a norm's groups are dealt to teams.
struct NormGroups {
  static constexpr int max_threads = 256;
  static constexpr int min_resident_blocks = 4;

  Tensor input;
  Norm norm;
  int row_groups;
  Team team;

  constexpr int64_t count() const { return input.rows * row_groups; }
  constexpr int block_teams() const { return max_threads / team.threads; }

  GPU_FUNCTION int64_t team_index() const {
    return (int64_t{block_index().x} * block_teams()) + (thread_index() / team.threads);
  }
};

// One group. One past the last has no columns, so that its team only joins the barriers.
template <class Input>
struct NormGroup {
  static constexpr int width = Input::width;

  const NormGroups& groups;
  int64_t row;
  int first_column;
  int columns;
  float mean = 0;
  float scale = 1;

  GPU_FUNCTION NormGroup(const NormGroups& all, int64_t index)
      : groups(all),
        row(index / all.row_groups),
        first_column(static_cast<int>(index % all.row_groups * all.norm.weight.columns)),
        columns(index < all.count() ? static_cast<int>(all.norm.weight.columns) : 0) {}

  template <class Visit>
  GPU_FUNCTION void for_own_columns(Visit visit) const {
    for (int column = groups.team.member() * width; column < columns;
         column += groups.team.threads * width) {
      visit(column);
    }
  }

  template <class Format>
  GPU_FUNCTION Pack<width> read(const Tensor& tensor, int column) const {
    return Format::read(tensor, row, first_column + column);
  }

  // The input, less the mean and times the scale as far as those are known.
  GPU_FUNCTION Pack<width> normalized(int column) const {
    Pack<width> values = read<Input>(groups.input, column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      values[index] = (values[index] - mean) * scale;
    }
    return values;
  }

  // The norm's weight with its offset.
  template <class Narrow>
  GPU_FUNCTION Pack<width> gain(int column) const {
    Pack<width> values = Narrow::read(groups.norm.weight, 0, column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      values[index] += groups.norm.weight_offset;
    }
    return values;
  }

  // Of the whole group, given each thread's sum.
  GPU_FUNCTION float mean_of(float sum, int round) const {
    return groups.team.sum(sum, round) / static_cast<float>(groups.norm.weight.columns);
  }

  GPU_FUNCTION void find_mean() {
    float sum = 0;
    for_own_columns([&](int column) { sum += total(normalized(column)); });
    mean = mean_of(sum, 0);
  }

  GPU_FUNCTION void set_scale(float squares, int round) {
    scale = inverse_root(mean_of(squares, round) + groups.norm.epsilon);
  }
};

// A team for each group.
template <class Input, class Narrow>
struct NormalizeKernel : NormGroups {
  Tensor output;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    NormGroup<Input> group(*this, team_index());
    if (norm.kind == NormKind::layer) group.find_mean();
    float squares = 0;
    group.for_own_columns([&](int column) {
      const auto values = group.normalized(column);
      squares += total(product(values, values));
    });
    group.set_scale(squares, 1);
    group.for_own_columns([&](int column) {
      auto values = product(group.normalized(column), group.template gain<Narrow>(column));
      if (norm.bias.data != nullptr) add(values, Narrow::read(norm.bias, 0, column));
      Narrow::write(output, group.row, group.first_column + column, values);
    });
  }
};

// Each team takes every `teams`th group, and sums the weights' gradients over those.
template <class Input, class Narrow>
struct NormalizeGradientKernel : NormGroups {
  static constexpr int width = Input::width;
  using Sums = Packing<float, width>;

  Tensor output_gradient;
  Tensor input_gradient;
  bool accumulate_input;
  int64_t teams;
  // A row for each team that has a group, or none.
  Tensor weight_sums;
  Tensor bias_sums;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    for (int64_t first = 0; first < count(); first += teams) {
      take(NormGroup<Input>(*this, first + team_index()), first > 0);
    }
  }

 private:
  GPU_FUNCTION void take(NormGroup<Input> group, bool has_sums) const {
    const bool is_layer = norm.kind == NormKind::layer;
    if (is_layer) group.find_mean();
    float squares = 0;
    float sum = 0;
    float products = 0;
    group.for_own_columns([&](int column) {
      const Pack<width> centered = group.normalized(column);
      const Pack<width> weighted = product(group.template read<Narrow>(output_gradient, column),
                                           group.template gain<Narrow>(column));
      squares += total(product(centered, centered));
      sum += total(weighted);
      products += total(product(weighted, centered));
    });
    // The parts of the gradient that moving the mean and the scale take away.
    group.set_scale(squares, 1);
    const float along_input = group.mean_of(products, 0) * group.scale;
    const float along_ones = is_layer ? group.mean_of(sum, 1) : 0.0F;

    group.for_own_columns([&](int column) {
      const Pack<width> normalized = group.normalized(column);
      const Pack<width> gradient = group.template read<Narrow>(output_gradient, column);
      Pack<width> values = product(gradient, group.template gain<Narrow>(column));
      GPU_UNROLL
      for (int index = 0; index < width; ++index) {
        values[index] =
            group.scale * (values[index] - along_ones - (normalized[index] * along_input));
      }
      Input::merge(input_gradient, group.row, group.first_column + column, values,
                   accumulate_input);
      if (weight_sums.data != nullptr) {
        Sums::merge(weight_sums, team_index(), column, product(gradient, normalized), has_sums);
      }
      if (bias_sums.data != nullptr) {
        Sums::merge(bias_sums, team_index(), column, gradient, has_sums);
      }
    });
  }
};

namespace {

NormGroups groups_of(const Tensor& input, const Norm& norm) {
  const int64_t width = norm.weight.columns;
  return {input, norm, static_cast<int>(input.columns / width),
          Team{threads_for(width, 8, NormGroups::max_threads)}};
}

// Calls `visit` with the Packings of the input and of the narrow tensors.
template <class Visit>
void with_norm_packings(const NormGroups& groups, std::initializer_list<Tensor> others,
                        Visit visit) {
  const Norm& norm = groups.norm;
  const bool is_packed =
      hold_packs(4, others) && hold_packs(4, {groups.input, norm.weight, norm.bias});
  with_packing<4>(norm.weight.dtype, is_packed, [&]<class Narrow>(Narrow narrow) {
    if (groups.input.dtype == DType::f32) {
      visit(Packing<float, Narrow::width>{}, narrow);
    } else {
      visit(narrow, narrow);
    }
  });
}

}  // namespace

void enqueue(Workspace& workspace, const Normalize& kernel) {
  if (kernel.output.empty()) return;
  const NormGroups groups = groups_of(kernel.input, kernel.norm);
  const int64_t blocks = divide_up(groups.count(), groups.block_teams());
  with_norm_packings(groups, {kernel.output}, [&]<class Input, class Narrow>(Input, Narrow) {
    launch(workspace.stream(), team_grid(blocks, NormGroups::max_threads),
           NormalizeKernel<Input, Narrow>{groups, kernel.output});
  });
}

void enqueue(Workspace& workspace, const NormalizeGradient& kernel) {
  if (kernel.input.empty()) return;
  Stream& stream = workspace.stream();
  const NormGroups groups = groups_of(kernel.input, kernel.norm);
  const int64_t blocks =
      std::min<int64_t>(divide_up(groups.count(), groups.block_teams()),
                        NormGroups::min_resident_blocks * stream.traits().multiprocessors);
  const int64_t teams = blocks * groups.block_teams();

  // The teams' sums for the weight and for the bias, then room to sum those.
  const int64_t rows = std::min(teams, groups.count());
  const int64_t width = kernel.norm.weight.columns;
  const int64_t bytes = sums_bytes(rows, width);
  std::byte* scratch = workspace.scratch((2 * bytes) + sums_bytes(parts_of(rows), width));
  const auto sums_for = [&](const Tensor& gradient, std::byte* memory) {
    const Tensor sums = Tensor::dense(memory, DType::f32, rows, width);
    return ColumnSums{gradient.empty() ? Tensor{} : sums, kernel.accumulate_weights, gradient};
  };
  const ColumnSums weight = sums_for(kernel.weight_gradient, scratch);
  const ColumnSums bias = sums_for(kernel.bias_gradient, scratch + bytes);

  with_norm_packings(groups, {kernel.output_gradient, kernel.input_gradient},
                     [&]<class Input, class Narrow>(Input, Narrow) {
                       launch(stream, team_grid(blocks, NormGroups::max_threads),
                              NormalizeGradientKernel<Input, Narrow>{
                                  groups, kernel.output_gradient, kernel.input_gradient,
                                  kernel.accumulate_input, teams, weight.input, bias.input});
                     });
  for (const ColumnSums& sums : {weight, bias}) {
    if (!sums.output.empty()) sum_columns(stream, sums, scratch + (2 * bytes));
  }
}

}  // namespace shardlm::gpu
