#include "unit/device/drivers.h"

#include <algorithm>

namespace shardlm::test {

Linear upload(Rig& rig, const LinearProblem& problem, Random& random) {
  const LinearShape& shape = problem.shape;
  return upload(rig, problem,
                rig.matrix(shape.matrix, problem.weights, shape.source_dtype, random));
}

Linear upload(Rig& rig, const LinearProblem& problem, const Matrix& weights) {
  const LinearShape& shape = problem.shape;
  const Linear kernel{.input = rig.input(problem.input, shape.input_dtype, shape.input_layout),
                      .norm = rig.input(problem.norm, shape.input_layout),
                      .weights = weights,
                      .bias = rig.input(problem.bias, DType::f32, shape.output_layout),
                      .activation = shape.activation,
                      .accumulate = shape.accumulate,
                      .output = rig.output(shape.tokens, shape.matrix.outputs, shape.output_dtype,
                                           shape.output_layout)};
  if (shape.accumulate) rig.write(kernel.output, problem.previous);
  return kernel;
}

Values solve(Rig& rig, const LinearProblem& problem, Random& random) {
  const Linear kernel = upload(rig, problem, random);
  rig.queue().run(kernel);
  return rig.read(kernel.output);
}

AttentionDriver::AttentionDriver(Rig& rig, const AttentionProblem& problem, Random& random)
    : rig_(&rig), problem_(&problem), outputs_(problem.sequences.size()) {
  const AttentionShape& shape = problem.shape;
  page_count_ = random.between(0, 1);
  for (const Sequence& sequence : problem.sequences) {
    page_count_ += divide_up(sequence.positions.end, page_tokens);
  }
  const KvShape cache{shape.kv_heads(), shape.head_dim, shape.dtype};
  const int64_t cache_bytes = std::max<int64_t>(page_count_ * cache.page_bytes(), 1);
  common_ = {.query_heads = shape.query_heads,
             .group_size = shape.group_size,
             .group_offset = shape.group_offset,
             .query_norm = rig.input(problem.query_norm, shape.layout),
             .key_norm = rig.input(problem.key_norm, shape.layout),
             .scale = shape.scale(),
             .window = shape.window,
             .cache = {cache, rig.allocate(cache_bytes, MemoryUse::sparse)},
             .sinks = rig.input(problem.sinks, DType::f32, shape.layout)};

  // Each page first serves another sequence, with values that would drown the right ones.
  const Sequence stale{{0, page_tokens},
                       random.values(page_tokens, shape.qkv_columns(), 100),
                       random.values(page_tokens, 2 * shape.pairs)};
  std::vector<std::vector<int64_t>> single_pages(page_count_);
  std::vector<Piece> pieces;
  for (int64_t page = 0; page < page_count_; ++page) {
    single_pages[page] = {page};
    pieces.push_back({&stale, &single_pages[page], stale.positions});
  }
  store(pieces);

  const std::vector<int64_t> shuffled = random.permutation(page_count_);
  auto next_page = shuffled.begin();
  pieces.clear();
  pages_.reserve(problem.sequences.size());
  for (const Sequence& sequence : problem.sequences) {
    const int64_t count = divide_up(sequence.positions.end, page_tokens);
    pages_.emplace_back(next_page, next_page + count);
    next_page += count;
    const Range history{0, sequence.positions.begin};
    if (!history.empty()) pieces.push_back({&sequence, &pages_.back(), history});
  }
  store(pieces);
}

void AttentionDriver::step(const std::vector<int64_t>& tokens, std::optional<int64_t> replay_key) {
  std::vector<Piece> pieces;
  for (int64_t index = 0; index < std::ssize(tokens); ++index) {
    if (tokens[index] == 0) continue;
    const Sequence& sequence = problem_->sequences[index];
    const int64_t position = sequence.positions.end - remaining(index);
    pieces.push_back({&sequence, &pages_[index], {position, position + tokens[index]}});
  }
  if (pieces.empty()) return;

  if (replay_key && !replayed_) replayed_ = allocate(pieces);
  Attention kernel = replay_key && replayed_ ? *replayed_ : allocate(pieces);
  fill(kernel, pieces);
  Values groups;
  for (const Piece& piece : pieces) {
    const Values& own = piece.sequence->groups;
    if (own.rows > 0) groups.append_rows(own.slice_rows(piece.positions));
  }
  kernel.sparsity = {problem_->group_tokens,
                     rig_->input(groups, DType::i32, problem_->shape.layout)};
  if (replay_key) {
    rig_->queue().replay(*replay_key, [&] { rig_->queue().run(kernel); });
  } else {
    rig_->queue().run(kernel);
  }

  const Values result = rig_->read(kernel.output);
  // The kernel may overwrite qkv, but not the guards around it.
  rig_->read(kernel.qkv);
  int64_t row = 0;
  for (int64_t index = 0; index < std::ssize(tokens); ++index) {
    outputs_[index].append_rows(result.slice_rows({row, row + tokens[index]}));
    row += tokens[index];
  }
}

int64_t AttentionDriver::remaining(int64_t sequence) const {
  return problem_->sequences[sequence].positions.size() - outputs_[sequence].rows;
}

Values AttentionDriver::output() const {
  Values all;
  for (const Values& part : outputs_) {
    all.append_rows(part);
  }
  return all;
}

Attention AttentionDriver::allocate(const std::vector<Piece>& pieces) {
  const AttentionShape& shape = problem_->shape;
  Attention kernel = common_;
  int64_t tokens = 0;
  for (const Piece& piece : pieces) {
    tokens += piece.positions.size();
    kernel.batch.longest_run = std::max(kernel.batch.longest_run, piece.positions.size());
  }
  kernel.qkv = rig_->output(tokens, shape.qkv_columns(), DType::f32, shape.layout);
  if (shape.pairs > 0) {
    kernel.rotation = rig_->input(Values(tokens, 2 * shape.pairs), DType::f32, shape.layout);
  }
  kernel.batch.runs = rig_->output(std::ssize(pieces), 4, DType::i32, Layout::dense);
  kernel.batch.slots = rig_->output(1, tokens, DType::i32, Layout::dense);
  kernel.batch.pages = rig_->output(1, page_count_, DType::i32, Layout::dense);
  kernel.output =
      rig_->output(tokens, shape.query_heads * shape.head_dim, shape.output_dtype, shape.layout);
  return kernel;
}

void AttentionDriver::fill(Attention& kernel, const std::vector<Piece>& pieces) {
  Values qkv;
  Values rotation;
  Values runs;
  std::vector<int64_t> slots;
  std::vector<int64_t> pages;
  for (const auto& [sequence, own_pages, positions] : pieces) {
    runs.append_rows(row_of({qkv.rows, positions.size(), positions.begin, std::ssize(pages)}));
    qkv.append_rows(sequence->qkv.slice_rows(positions));
    rotation.append_rows(sequence->rotation.slice_rows(positions));
    pages.insert(pages.end(), own_pages->begin(),
                 own_pages->begin() + divide_up(positions.end, page_tokens));
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const int64_t page = (*own_pages)[position / page_tokens];
      slots.push_back((page * page_tokens) + (position % page_tokens));
    }
  }
  kernel.batch.pages = Tensor::dense(kernel.batch.pages.data, DType::i32, 1, std::ssize(pages));
  rig_->write(kernel.qkv, qkv);
  if (!kernel.rotation.empty()) rig_->write(kernel.rotation, rotation);
  rig_->write(kernel.batch.runs, runs);
  rig_->write(kernel.batch.slots, row_of(slots));
  rig_->write(kernel.batch.pages, row_of(pages));
}

void AttentionDriver::store(const std::vector<Piece>& pieces) {
  if (pieces.empty()) return;
  Attention kernel = allocate(pieces);
  fill(kernel, pieces);
  // The cache fills as with any window, but there is next to nothing to compute.
  kernel.window = 1;
  rig_->queue().run(kernel);
}

Values solve(Rig& rig, const AttentionProblem& problem, Chunking chunking, Random& random) {
  AttentionDriver driver(rig, problem, random);
  std::vector<int64_t> tokens(problem.sequences.size());
  for (bool finished = false; !finished;) {
    finished = true;
    for (int64_t index = 0; index < std::ssize(tokens); ++index) {
      const int64_t remaining = driver.remaining(index);
      int64_t most = chunking == Chunking::whole ? remaining : 1;
      if (chunking == Chunking::mixed) {
        most = random.pick<int64_t>(
            {0, 1, random.between(2, 8), random.between(9, 70), random.between(9, 200)});
      }
      tokens[index] = std::min(most, remaining);
      finished = finished && tokens[index] == remaining;
    }
    driver.step(tokens);
  }
  return driver.output();
}

}  // namespace shardlm::test
