// The products of a mixture of experts. All of a step's experts share one job of the thread team,
// and each reads its matrix once for all the tokens that chose it.
#include <algorithm>
#include <span>

#include "device/cpu/kernels.h"
#include "device/cpu/matmul/lookahead.h"

namespace shardlm {
namespace {

// Some of one expert's choices, no more than a piece of Linear takes.
struct Group {
  int64_t expert;
  // Numbered from the first of the kernel's experts, as its rows are.
  Range rows;
};

int64_t most_groups(const Choices& choices, int64_t rows) {
  return std::min(rows, choices.bounds.columns + (rows / max_linear_tokens));
}

// A kernel's groups in order, at the start of the shared scratch, and `extra_bytes` after them.
class Groups {
 public:
  Groups(const Choices& choices, int64_t rows, int64_t extra_bytes, KernelContext& context)
      : choices_(choices), first_(choices.bounds.row<int32_t>(0)[0]) {
    const int64_t bytes = round_up(most_groups(choices, rows) * int64_t{sizeof(Group)}, line_bytes);
    std::byte* memory = context.shared_scratch(bytes + extra_bytes);
    extra_ = memory + bytes;
    auto* groups = reinterpret_cast<Group*>(memory);
    size_t count = 0;
    const int32_t* bounds = choices.bounds.row<int32_t>(0);
    for (int64_t expert = 0; expert + 1 < choices.bounds.columns; ++expert) {
      const int64_t size = bounds[expert + 1] - bounds[expert];
      const int64_t parts = divide_up(size, max_linear_tokens);
      const int64_t begin = bounds[expert] - first_;
      for (int64_t index = 0; index < parts; ++index) {
        const Range part = part_of(size, linear_token_granule, parts, index);
        groups[count++] = {expert, {begin + part.begin, begin + part.end}};
        largest_ = std::max(largest_, part.size());
      }
    }
    groups_ = {groups, count};
  }

  std::span<const Group> all() const { return groups_; }
  int64_t largest() const { return largest_; }
  std::byte* extra() const { return extra_; }

  const int32_t* tokens(const Group& group) const {
    return choices_.tokens.row<int32_t>(0) + first_ + group.rows.begin;
  }

  const float* weights(const Group& group) const {
    return choices_.weights.row<float>(0) + first_ + group.rows.begin;
  }

 private:
  Choices choices_;
  int64_t first_;
  std::span<const Group> groups_;
  int64_t largest_ = 0;
  std::byte* extra_ = nullptr;
};

Tensor bias_of(std::span<const Tensor> biases, const Group& group) {
  return biases.empty() ? Tensor{} : biases[group.expert];
}

// These two take experts of one format, and at least one choice.
void run_alike(const ExpertsUp& kernel, KernelContext& context) {
  const FormatKernels format = context.format_of(kernel.weights.front());
  const MatrixShape& shape = kernel.weights.front().shape;
  const int64_t tokens = kernel.input.rows;
  const int64_t token_bytes = format.operand_bytes(shape);
  const Groups groups(kernel.choices, kernel.output.rows, tokens * token_bytes, context);

  const Operands operands{groups.extra(), tokens, /*will_be_gathered=*/true};
  const Linear any{.input = kernel.input, .norm = kernel.norm, .weights = kernel.weights.front()};
  context.team().for_ranges(tokens, format.tokens_per_task,
                            [&](Range range) { format.make_operands(any, range, operands); });

  // Few groups are cut further, so that the threads end together.
  const int64_t count = std::ssize(groups.all());
  const int64_t pieces =
      std::min(divide_up(16 * context.team().size(), count), divide_up(shape.outputs, panel_rows));
  context.for_each_with_bytes(
      count * pieces, groups.largest() * token_bytes, [&](int64_t index, std::byte* scratch) {
        const Group& group = groups.all()[index / pieces];
        const Operands own{scratch, group.rows.size()};
        format.gather_operands(shape, operands, groups.tokens(group), own);
        format.multiply({.weights = kernel.weights[group.expert],
                         .bias = bias_of(kernel.biases, group),
                         .activation = kernel.activation,
                         .output = kernel.output.slice_rows(group.rows)},
                        own,
                        {{0, group.rows.size()},
                         part_of(shape.outputs, panel_rows, pieces, index % pieces),
                         shape.outputs});
      });
}

void run_alike(const ExpertsDown& kernel, KernelContext& context) {
  const FormatKernels format = context.format_of(kernel.weights.front());
  const MatrixShape& shape = kernel.weights.front().shape;
  const int64_t row_bytes = format.operand_bytes(shape);
  const Groups groups(kernel.choices, kernel.input.rows, kernel.input.rows * row_bytes, context);
  const auto operands_of = [&](const Group& group) {
    return Operands{groups.extra() + (group.rows.begin * row_bytes), group.rows.size()};
  };
  context.team().for_each(std::ssize(groups.all()), [&](int64_t index) {
    const Group& group = groups.all()[index];
    format.make_operands(
        {.input = kernel.input.slice_rows(group.rows), .weights = kernel.weights[group.expert]},
        {0, group.rows.size()}, operands_of(group));
  });

  // A task takes some outputs through every expert, so no two add to one sum.
  const int64_t tasks = std::min(context.team().size() * (kernel.output.rows > 4 ? 2 : 1),
                                 divide_up(shape.outputs, strip_rows));
  context.team().for_each(tasks, [&](int64_t task) {
    const Range outputs = part_of(shape.outputs, strip_rows, tasks, task);
    for (const Group& group : groups.all()) {
      format.multiply({.weights = kernel.weights[group.expert],
                       .bias = bias_of(kernel.biases, group),
                       .output = kernel.output},
                      operands_of(group),
                      {.tokens = {0, group.rows.size()},
                       .outputs = outputs,
                       .horizon = outputs.end,
                       .rows = groups.tokens(group),
                       .weights = groups.weights(group)});
    }
  });
}

// Operands are made for one format, so each stretch of experts that share one is run by itself.
// `by_choice` is the tensor that has a row for each choice.
template <class Experts>
void run_by_format(const Experts& kernel, Tensor Experts::* by_choice, KernelContext& context) {
  if (kernel.output.empty()) return;
  const int32_t* bounds = kernel.choices.bounds.template row<int32_t>(0);
  for (int64_t first = 0, end = 0; first < std::ssize(kernel.weights); first = end) {
    const WeightFormat format = kernel.weights[first].shape.format;
    while (end < std::ssize(kernel.weights) && kernel.weights[end].shape.format == format) {
      ++end;
    }
    if (bounds[first] == bounds[end]) continue;
    Experts part = kernel;
    part.weights = kernel.weights.subspan(first, end - first);
    if (!kernel.biases.empty()) part.biases = kernel.biases.subspan(first, end - first);
    part.choices = kernel.choices.of({first, end});
    part.*by_choice =
        (kernel.*by_choice).slice_rows({bounds[first] - bounds[0], bounds[end] - bounds[0]});
    run_alike(part, context);
  }
}

}  // namespace

void run_on_cpu(const ExpertsUp& kernel, KernelContext& context) {
  run_by_format(kernel, &ExpertsUp::output, context);
}

void run_on_cpu(const ExpertsDown& kernel, KernelContext& context) {
  run_by_format(kernel, &ExpertsDown::input, context);
}

}  // namespace shardlm
