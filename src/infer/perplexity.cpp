#include "infer/perplexity.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "device/arena.h"

namespace shardlm {
namespace {

std::vector<int32_t> count_up_to(int64_t end) {
  std::vector<int32_t> numbers(end);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TopCandidates lay_out_sums(Arena& arena, int64_t rows) {
  return {.ids = arena.take(DType::i32, rows, 1),
          .values = arena.take(DType::f32, rows, 1),
          .log_sums = arena.take(DType::f32, rows, 1)};
}

// Only each row's log-sum and its target's logit cross to the host.
void add_losses(TpDecoder& decoder, std::span<const int32_t> targets, std::byte* scratch,
                TextScore& score) {
  const int64_t rows = std::ssize(targets);
  Arena arena(scratch);
  TopCandidates kernel = lay_out_sums(arena, rows);
  kernel.logits = decoder.logits({0, rows});
  Queue& queue = decoder.queue();
  queue.run(kernel);
  std::vector<float> log_sums(rows);
  std::vector<float> logits(rows);
  queue.download(kernel.log_sums, Tensor::dense(log_sums.data(), DType::f32, rows, 1));
  for (int64_t row = 0; row < rows; ++row) {
    queue.download(
        kernel.logits.slice_rows({row, row + 1}).slice_columns({targets[row], targets[row] + 1}),
        Tensor::dense(&logits[row], DType::f32, 1, 1));
  }
  queue.sync();
  for (int64_t row = 0; row < rows; ++row) {
    score.loss_sum += double{log_sums[row]} - logits[row];
  }
  score.targets += rows;
  if (!std::isfinite(score.loss_sum)) {
    throw InputError("the model's logits are not finite; its weights may be damaged");
  }
}

}  // namespace

TextScore score_text(TpDecoder& decoder, std::span<const int32_t> ids, int64_t window,
                     const std::function<void(const TextScore&)>& on_window) {
  const int64_t chunk = decoder.limits().tokens;
  Arena counter(nullptr);
  lay_out_sums(counter, chunk);
  const Buffer scratch = decoder.device().allocate(counter.used_bytes(), MemoryUse::dense);

  TextScore score;
  for (int64_t start = 0; start + 1 < std::ssize(ids); start += window) {
    const int64_t inputs = std::min(window, std::ssize(ids) - start) - 1;
    for (int64_t position = 0; position < inputs; position += chunk) {
      const int64_t count = std::min(chunk, inputs - position);
      const std::span<const int32_t> tokens = ids.subspan(start + position, count + 1);
      decoder.step({.tokens = {tokens.begin(), tokens.end() - 1},
                    .runs = {{.tokens = static_cast<int32_t>(count),
                              .position = static_cast<int32_t>(position)}},
                    .pages = count_up_to(divide_up(position + count, page_tokens)),
                    .predicting = count_up_to(count)});
      add_losses(decoder, tokens.subspan(1), scratch.get(), score);
    }
    on_window(score);
  }
  return score;
}

}  // namespace shardlm
