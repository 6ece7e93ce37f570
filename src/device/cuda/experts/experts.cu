// Launches the experts' two products. For one token each is one kernel. For more, a kernel readies
// a row for each choice and another multiplies, after a norm or before each token's are added up.
#include <type_traits>

#include "device/cuda/experts/combine.h"
#include "device/cuda/experts/formats.h"
#include "device/cuda/experts/strips.h"

namespace shardlm::gpu {
namespace {

// Steps of up to so many tokens never take tiles, so that a token's bits are its own.
constexpr int64_t most_exact_tokens = 16;
// Tiles are for experts that have more than so many choices on average.
constexpr int64_t most_streamed_choices = 8;
// No kernel reads more rows of the readied input at once.
constexpr int largest_batch = Bf16TilesKernel::batch_size;

// What ExpertsUp and ExpertsDown have in common.
struct ChoiceProducts {
  std::span<const Matrix> weights;
  Choices choices;
  int64_t tokens = 0;
  // As in ReadyChoicesKernel.
  Tensor input;
  const int32_t* input_rows = nullptr;
  Activation activation = Activation::none;
  Tensor output;  // a row for each choice

  // Calls `visit` with each span and its Format.
  template <class Visit>
  void for_each_span(const Visit& visit) const {
    for (int expert = 0; expert < std::ssize(weights);) {
      const auto span = ExpertSpan::at(weights, choices, output.rows, expert);
      with_expert_format(span.first.shape.format, [&](auto format) { visit(span, format); });
      expert += span.experts;
    }
  }

  Epilogue epilogue() const {
    return Epilogue::of({.weights = weights.front(), .activation = activation, .output = output});
  }

  bool prefers_tiles() const {
    return tokens > most_exact_tokens && output.rows > most_streamed_choices * std::ssize(weights);
  }

  // Of the readied input, which the spans use in turn.
  int64_t ready_bytes() const {
    int64_t bytes = 0;
    for_each_span([&]<class Format>(const ExpertSpan& span, Format) {
      bytes =
          std::max(bytes, Format::input_bytes(span.first.shape, span.ready_rows(largest_batch)));
    });
    return round_up(bytes, 256);
  }
};

// How many pieces each of so many warps can have under way.
template <class Product>
int ring_depth_for(const Product& product, int64_t warps, int64_t free_bytes) {
  return static_cast<int>(std::min<int64_t>(
      {free_bytes / (warps * Product::piece_bytes), product.pieces(), most_copy_groups}));
}

// With a `source`, the input is made from its one token.
template <class Format, class Input>
void enqueue_strips(Stream& stream, const ExpertSpan& span, const Epilogue& epilogue,
                    const Input& input, const RawInput& source = {}) {
  const MatrixShape& shape = span.first.shape;
  const GpuTraits gpu = stream.traits();
  const auto product = Format::product(span.first);
  const int64_t batches = span.most_batches(ExpertStrips::batch_size);
  ExpertStrips plan{.span = span,
                    .epilogue = epilogue,
                    .source = source,
                    .strips = static_cast<int>(divide_up(shape.outputs, strip_rows)),
                    .block_strips = 1,
                    .rings_offset = ExpertStrips::input_offset};
  // Few strips are spread over all the multiprocessors, though some warps then have none.
  while (plan.block_strips < std::min(ExpertStrips::warps / plan.halves(), plan.strips) &&
         batches * plan.batch_blocks() > gpu.multiprocessors) {
    ++plan.block_strips;
  }
  if (!source.input.empty()) plan.rings_offset += static_cast<int>(Format::input_bytes(shape, 1));
  const int64_t warps = int64_t{plan.block_strips} * plan.halves();
  plan.ring_depth = ring_depth_for(product, warps, gpu.overlapped_shared_bytes - plan.rings_offset);
  launch(stream,
         {.x = batches * plan.batch_blocks(),
          .threads = ExpertStrips::max_threads,
          .shared_bytes =
              plan.rings_offset + (warps * plan.ring_depth * Format::Product::piece_bytes)},
         ExpertStripsKernel<Format>{plan, product, input});
}

template <class Form>
void enqueue_ready_choices(Stream& stream, const ChoiceProducts& job, const ExpertSpan& span,
                           const Form& target) {
  using Ready = ReadyChoicesKernel<Form>;
  const int64_t blocks = divide_up(job.input.columns, block_columns);
  const int64_t groups = divide_up(job.output.rows, Ready::warps);
  // A warp takes a whole row only if that leaves enough of them.
  const int64_t warp_blocks = groups > stream.traits().multiprocessors ? blocks : 1;
  launch(stream, {.x = groups, .y = blocks / warp_blocks, .threads = Ready::max_threads},
         Ready{span, job.input, job.input_rows, static_cast<int>(warp_blocks), target});
}

// `scratch` has the job's ready_bytes.
void enqueue_products(Stream& stream, const ChoiceProducts& job, std::byte* scratch) {
  job.for_each_span([&]<class Format>(const ExpertSpan& span, Format) {
    auto input = Format::input(span.first.shape, span.ready_rows(largest_batch));
    input.data = scratch;
    enqueue_ready_choices(stream, job, span, input);
    using Tiles = typename Format::Tiles;
    if constexpr (!std::is_void_v<Tiles>) {
      static_assert(Tiles::batch_size <= largest_batch);
      if (job.prefers_tiles()) {
        const Tiles kernel{{span, job.epilogue(), input}};
        return launch(stream,
                      {.x = span.most_batches(Tiles::batch_size) * kernel.batch_blocks(),
                       .threads = Tiles::max_threads,
                       .shared_bytes = Tiles::shared_bytes},
                      kernel);
      }
    }
    enqueue_strips<Format>(stream, span, job.epilogue(), input);
  });
}

// False if a block lacks the warps or the shared memory for it.
template <class Format>
bool try_lone_token(Stream& stream, const ExpertSpan& span, const ExpertsDown& job) {
  const MatrixShape& shape = span.first.shape;
  const auto product = Format::product(span.first);
  const int64_t warps = job.input.rows;
  const int64_t input_bytes = Format::input_bytes(shape, 1);
  const int64_t rings_offset = LoneTokenDown::input_offset + (warps * input_bytes);
  const int depth =
      ring_depth_for(product, warps, stream.traits().overlapped_shared_bytes - rings_offset);
  if (warps > LoneTokenDown::most_choices || depth < 1) return false;
  const LoneTokenDown plan{.span = span,
                           .input = job.input,
                           .weights = job.choices.weights.row<float>(0),
                           .output = job.output,
                           .input_bytes = static_cast<int>(input_bytes),
                           .rings_offset = static_cast<int>(rings_offset),
                           .ring_depth = depth};
  launch(stream,
         {.x = divide_up(shape.outputs, strip_rows),
          .threads = static_cast<int>(warps * warp_lanes),
          .shared_bytes = rings_offset + (warps * depth * Format::Product::piece_bytes)},
         LoneTokenDownKernel<Format>{plan, product, Format::input(shape, 1)});
  return true;
}

}  // namespace

void enqueue(Workspace& workspace, const ExpertsUp& kernel) {
  if (kernel.output.empty()) return;
  Stream& stream = workspace.stream();
  ChoiceProducts job{.weights = kernel.weights,
                     .choices = kernel.choices,
                     .tokens = kernel.input.rows,
                     .input = kernel.input,
                     .input_rows = kernel.choices.tokens.row<int32_t>(0),
                     .activation = kernel.activation,
                     .output = kernel.output};
  const auto source_for = [&](const Matrix& matrix) {
    return RawInput::of(kernel.input, kernel.norm, matrix);
  };
  if (std::all_of(kernel.weights.begin(), kernel.weights.end(),
                  [&](const Matrix& matrix) { return source_for(matrix).is_small(); })) {
    return job.for_each_span([&]<class Format>(const ExpertSpan& span, Format) {
      enqueue_strips<Format>(stream, span, job.epilogue(), Format::input(span.first.shape, 1),
                             source_for(span.first));
    });
  }
  const int64_t ready_bytes = job.ready_bytes();
  const int64_t stride = round_up(kernel.input.columns, slice_columns);
  std::byte* scratch = workspace.scratch(ready_bytes + (job.tokens * stride * size_of(DType::f32)));
  if (kernel.norm.kind != NormKind::none) {
    job.input = {scratch + ready_bytes, DType::f32, job.tokens, kernel.input.columns, stride};
    enqueue_ready_input(stream, source_for({}),
                        FloatInput<float>{job.input.data, static_cast<int>(stride), stride});
  }
  enqueue_products(stream, job, scratch);
}

void enqueue(Workspace& workspace, const ExpertsDown& kernel) {
  if (kernel.output.empty() || kernel.input.rows == 0) return;
  Stream& stream = workspace.stream();
  const int64_t outputs = kernel.output.columns;
  ChoiceProducts job{
      .weights = kernel.weights,
      .choices = kernel.choices,
      .tokens = kernel.output.rows,
      .input = kernel.input,
      .output = {nullptr, DType::f32, kernel.input.rows, outputs, round_up(outputs, 4)}};
  bool is_done = false;
  job.for_each_span([&]<class Format>(const ExpertSpan& span, Format) {
    is_done = job.tokens == 1 && span.experts == std::ssize(kernel.weights) &&
              try_lone_token<Format>(stream, span, kernel);
  });
  if (is_done) return;

  const int64_t ready_bytes = job.ready_bytes();
  std::byte* scratch =
      workspace.scratch(ready_bytes + (job.output.rows * job.output.stride_bytes()));
  job.output.data = scratch + ready_bytes;
  enqueue_products(stream, job, scratch);
  const CombineKernel combine{kernel.choices, job.output, kernel.output};
  launch(stream, combine.grid(), combine);
}

}  // namespace shardlm::gpu
