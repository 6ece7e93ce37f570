#include "infer/speed/device_speed.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/stopwatch.h"
#include "comm/exchange.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {
namespace {

constexpr int64_t probe_columns = 2048;
// A trial is the median of this many rounds.
constexpr size_t trial_rounds = 5;
// A round of the long trials spans the usual period of a cgroup's quota, which is 0.1 s.
constexpr double long_trial_s = 0.5;
constexpr double short_trial_s = 0.1;

std::vector<float> random_values(int64_t rows, int64_t columns) {
  std::vector<float> values(rows * columns);
  random_parameters(DType::f32)
      ->read_rows({.rows = rows, .columns = columns}, {0, rows},
                  std::as_writable_bytes(std::span(values)));
  return values;
}

Tensor as_words(std::byte* data, int64_t bytes) {
  return Tensor::dense(data, DType::i32, 1, bytes / size_of(DType::i32));
}

}  // namespace

SpeedTrial::SpeedTrial(Communicator& communicator, Device& device, int threads, WeightFormat format)
    : communicator_(communicator),
      device_(device),
      format_(format),
      queue_(device.create_queue()),
      linear_(random_linear(device.is_host() ? std::clamp(256 * threads, 1024, 4096) : 8192)) {}

double SpeedTrial::products_per_s() {
  const int64_t products = linear_.input.rows * linear_.weights.shape.rows() * probe_columns;
  return static_cast<double>(products) * calls_per_s(long_trial_s, [&] { queue_->run(linear_); });
}

double SpeedTrial::read_bytes_per_s(int64_t bytes) {
  const int64_t neighbours = std::ssize(ranks_on_own_host(communicator_));
  bytes = std::min(bytes, device_.memory_budget().available_bytes / (4 * neighbours));
  if (const auto own = address_space_budget()) bytes = std::min(bytes, own->available_bytes / 4);

  // Copying a matrix is quicker than making another.
  const int64_t matrix_bytes = linear_.weights.shape.bytes();
  const int64_t copies = std::max<int64_t>(1, bytes / matrix_bytes);
  std::vector<std::byte> original(matrix_bytes);
  queue_->download(as_words(linear_.weights.data, matrix_bytes),
                   as_words(original.data(), matrix_bytes));
  queue_->sync();
  std::byte* memory = allocate(copies * matrix_bytes);
  for (int64_t copy = 0; copy < copies; ++copy) {
    queue_->upload(as_words(original.data(), matrix_bytes),
                   as_words(memory + (copy * matrix_bytes), matrix_bytes));
  }

  Linear step = linear_;
  step.input.rows = step.output.rows = 1;
  return static_cast<double>(copies * matrix_bytes) * calls_per_s(long_trial_s, [&] {
           for (int64_t copy = 0; copy < copies; ++copy) {
             step.weights.data = memory + (copy * matrix_bytes);
             queue_->run(step);
           }
         });
}

double SpeedTrial::inputs_per_s() {
  const Linear narrow = random_linear(strip_rows);
  return static_cast<double>(narrow.input.rows * probe_columns) *
         calls_per_s(short_trial_s, [&] { queue_->run(narrow); });
}

double SpeedTrial::attention_products_per_s(const AttentionSpec& spec, DType kv_dtype) {
  constexpr int32_t tokens = 512;
  constexpr int64_t pages = tokens / page_tokens;
  std::vector<int32_t> counting(tokens);
  std::iota(counting.begin(), counting.end(), 0);
  const Tensor slots = tensor_of(counting);
  const KvShape cache{spec.kv_heads, spec.head_dim, kv_dtype};
  const DType output_dtype = activation_dtype(format_);
  const int64_t columns = spec.query_heads * spec.head_dim;
  const Attention attention{
      .qkv = random_tensor(tokens, columns + (2 * spec.kv_heads * spec.head_dim)),
      .query_heads = spec.query_heads,
      .group_size = spec.query_heads / spec.kv_heads,
      .batch = {.runs = tensor_of({0, tokens, 0, 0}),
                .slots = slots,
                .pages = slots.slice_columns({0, pages}),
                .longest_run = tokens},
      .cache = {cache, allocate(pages * cache.page_bytes())},
      .output = Tensor::dense(allocate(tokens * columns * size_of(output_dtype)), output_dtype,
                              tokens, columns)};
  // A token sees half of the prompt on average, and has a product with each key and each value.
  return static_cast<double>(columns * tokens * tokens) *
         calls_per_s(short_trial_s, [&] { queue_->run(attention); });
}

std::byte* SpeedTrial::allocate(int64_t bytes) {
  return buffers_.emplace_back(device_.allocate(bytes, MemoryUse::dense)).get();
}

Tensor SpeedTrial::random_tensor(int64_t rows, int64_t columns) {
  std::vector<float> values = random_values(rows, columns);
  const Tensor tensor =
      Tensor::dense(allocate(rows * columns * size_of(DType::f32)), DType::f32, rows, columns);
  queue_->upload(Tensor::dense(values.data(), DType::f32, rows, columns), tensor);
  return tensor;
}

Tensor SpeedTrial::tensor_of(std::vector<int32_t> values) {
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(values));
  const Tensor tensor = as_words(allocate(std::ssize(bytes)), std::ssize(bytes));
  queue_->upload(as_words(bytes.data(), std::ssize(bytes)), tensor);
  return tensor;
}

// The first product of a gated MLP, which is most of a model's work.
Linear SpeedTrial::random_linear(int64_t outputs) {
  const MatrixShape shape{outputs, probe_columns, format_, /*gated=*/true};
  const Matrix weights{shape, allocate(shape.bytes())};
  const int64_t piece_rows = std::min<int64_t>(outputs, 256);
  std::vector<float> values = random_values(piece_rows, probe_columns);
  for (int64_t row = 0; row < shape.rows(); row += piece_rows) {
    if (is_coded(format_)) {
      // Integer products take the same time for any codes, and these make finite scales.
      const auto fill = [](Range /*rows*/, std::span<std::byte> words) {
        std::ranges::fill(words, std::byte{0x21});
      };
      queue_->upload_coded_rows(fill, {0, piece_rows}, weights, row);
    } else {
      queue_->upload_rows(Tensor::dense(values.data(), DType::f32, piece_rows, probe_columns),
                          weights, row);
    }
  }
  const int64_t tokens = device_.is_host() ? 256 : 2048;
  const DType rounded = activation_dtype(format_);
  return {
      .input = random_tensor(tokens, probe_columns),
      .norm = {.kind = NormKind::rms, .epsilon = 1e-5F, .weight = random_tensor(1, probe_columns)},
      .weights = weights,
      .activation = Activation::silu,
      .output =
          Tensor::dense(allocate(tokens * outputs * size_of(rounded)), rounded, tokens, outputs)};
}

double SpeedTrial::calls_per_s(double seconds, const std::function<void()>& call) {
  call();
  queue_->sync();
  communicator_.barrier();
  std::array<double, trial_rounds> rates{};
  for (double& rate : rates) {
    const Stopwatch round;
    int calls = 0;
    do {
      call();
      queue_->sync();
      ++calls;
    } while (round.seconds() < seconds / trial_rounds);
    rate = calls / round.seconds();
  }
  std::ranges::sort(rates);
  return rates[trial_rounds / 2];
}

}  // namespace shardlm
