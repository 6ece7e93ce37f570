#include "serve/prefixes/store.h"

#include <openssl/sha.h>

#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace shardlm::serve {
namespace {

constexpr size_t pieces_read_ahead = 6;
constexpr int64_t most_backlog_bytes = 64 * mebibyte;
// Each save empties the pipeline of stages, so a long prompt is saved in parts of this many pages.
constexpr int64_t pages_between_saves = 16;
// If the disk falls so far behind, the oldest is given up.
constexpr size_t most_waiting_saves = 256;

// Not a mere checksum, as a client could then make up tokens that stand for another's.
std::string sha256_of(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace

std::string PrefixStore::Prefix::file_of(PrefixPiece piece) const {
  return hashes.at(piece.page_number) +
         std::array{".page", ".window", ".state"}.at(static_cast<size_t>(piece.kind));
}

PrefixStore::PrefixStore(TpDecoder& decoder, std::vector<std::string> identities,
                         PrefixCacheSettings settings)
    : decoder_(decoder),
      cache_(decoder.scheduler().cache()),
      identities_(std::move(identities)),
      files_(std::move(settings)) {
  std::ranges::transform(identities_, identities_.begin(), sha256_of);
  decoder_.scheduler().set_on_remove([this](SequenceId id, const Sequence& sequence) {
    plan_save(id, sequence, /*is_last=*/true);
    planned_pages_.erase(id);
  });
}

PrefixStore::~PrefixStore() {
  decoder_.scheduler().set_on_remove({});
}

PrefixStore::Prefix PrefixStore::prefix_of(std::span<const int32_t> tokens,
                                           const Owner& owner) const {
  Prefix prefix{{tokens.begin(), tokens.begin() + page_boundary(std::ssize(tokens))}, owner};
  std::string hash = sha256_of(identities_.at(owner.adapter) + "salt " + owner.cache_salt);
  for (; std::ssize(tokens) >= page_tokens; tokens = tokens.subspan(page_tokens)) {
    hash = sha256_of(
        hash.append(reinterpret_cast<const char*>(tokens.data()), page_tokens * sizeof(int32_t)));
    prefix.hashes.push_back(hash);
  }
  return prefix;
}

std::vector<int32_t> PrefixStore::pages_in_memory(const Prefix& prefix) const {
  std::vector<int32_t> pages;
  cache_.find_pages(prefix.tokens, prefix.owner, pages);
  return pages;
}

bool PrefixStore::has_room_for(const Prefix& prefix) const {
  const PagePool& pool = cache_.pages();
  const auto shared = std::ranges::count_if(pages_in_memory(prefix),
                                            [&](int32_t page) { return pool.is_used(page); });
  return pool.used() == 0 || std::ssize(prefix.hashes) + 1 - shared <= pool.available();
}

bool PrefixStore::waits_for_room() const {
  if (loads_.empty()) return false;
  const Load& next = *loads_.front();
  return !next.is_planned && !next.wanted.expired() && !has_room_for(next.prefix);
}

bool PrefixStore::can_work() const {
  return (!loads_.empty() && !waits_for_room()) ||
         (!saves_.empty() && files_.backlog() < most_backlog_bytes / 2);
}

void PrefixStore::work(std::chrono::steady_clock::duration time) {
  // First, as loading may evict what has yet to be saved.
  while (!saves_.empty()) {
    go_on(saves_.front());
    if (!saves_.front().pieces.empty()) break;
    saves_.pop_front();
  }
  if (loads_.empty() || waits_for_room()) return;
  Load& load = *loads_.front();
  const bool has_pieces = std::exchange(load.is_planned, true) || plan(load);
  if (!has_pieces || go_on(load, std::chrono::steady_clock::now() + time)) loads_.pop_front();
}

std::weak_ptr<void> PrefixStore::load(const Request& request, std::weak_ptr<void> wanted) {
  if (request.reads_whole_prompt()) return {};
  // The last token is always read, for its logits.
  Load load{prefix_of(std::span(request.prompt).first(request.prompt.size() - 1), request.owner),
            std::move(wanted)};
  // While it waits for room, memory may lose what it has now.
  const bool may_have_it = !load.prefix.hashes.empty() && files_.has(load.prefix.file_of({}));
  if (!plan(load) && (!may_have_it || has_room_for(load.prefix))) return {};
  return loads_.emplace_back(std::make_shared<Load>(std::move(load)));
}

bool PrefixStore::plan(Load& load) const {
  load.pieces.clear();
  load.most_pages = std::ssize(load.prefix.hashes);
  for (PrefixPiece page{PieceKind::page, std::ssize(pages_in_memory(load.prefix))};
       page.page_number < load.most_pages && files_.has(load.prefix.file_of(page));
       ++page.page_number) {
    load.pieces.push_back(page);
  }
  return !load.pieces.empty() || plan_resumption(load);
}

// Finds the last of the pages in memory whose state and window are at hand. Returns whether any of
// those is to be loaded.
bool PrefixStore::plan_resumption(Load& load) const {
  const std::vector<int32_t> pages = pages_in_memory(load.prefix);
  for (load.most_pages = std::min(load.most_pages, std::ssize(pages)); load.most_pages > 0;) {
    std::vector<PrefixPiece> lacking = cache_.needed_to_resume(load.most_pages--);
    std::erase_if(lacking,
                  [&](PrefixPiece piece) { return cache_.find(piece, pages).has_value(); });
    if (std::ranges::all_of(
            lacking, [&](PrefixPiece piece) { return files_.has(load.prefix.file_of(piece)); })) {
      load.pieces.assign(lacking.begin(), lacking.end());
      return !lacking.empty();
    }
  }
  return false;
}

bool PrefixStore::go_on(Load& load, std::chrono::steady_clock::time_point deadline) {
  while (!load.wanted.expired()) {
    while (load.reads.size() < std::min(pieces_read_ahead, load.pieces.size())) {
      const PrefixPiece next = load.pieces[load.reads.size()];
      load.reads.push_back(files_.read(load.prefix.file_of(next), decoder_.piece_bytes(next.kind)));
    }
    if (std::chrono::steady_clock::now() >= deadline ||
        load.reads.front().wait_until(deadline) == std::future_status::timeout)
      return false;
    const PrefixPiece piece = load.pieces.front();
    std::optional<PrefixFiles::Bytes> bytes = load.reads.front().get();
    load.pieces.pop_front();
    load.reads.pop_front();
    const bool is_there =
        bytes && cache_.add(piece, load.prefix.tokens, load.prefix.owner, [&](int32_t number) {
          decoder_.copy_piece({PieceCopy::Way::into_cache, piece.kind, number}, *bytes);
          if (piece.kind == PieceKind::page) loaded_tokens_ += page_tokens;
        });
    if (is_there && !load.pieces.empty()) continue;
    load.reads.clear();
    const bool can_resume = is_there && piece.kind != PieceKind::page;
    if (can_resume || !plan_resumption(load)) break;
  }
  return true;
}

void PrefixStore::note_progress() {
  for (const auto& [id, sequence] : decoder_.scheduler().sequences()) {
    const int64_t new_pages = sequence.published - planned_pages_[id];
    const bool ends_prompt = sequence.published == sequence.prompt_length / page_tokens;
    if (new_pages >= (ends_prompt ? 1 : pages_between_saves))
      plan_save(id, sequence, /*is_last=*/false);
  }
}

void PrefixStore::plan_save(SequenceId id, const Sequence& sequence, bool is_last) {
  planned_pages_[id] = sequence.published;
  // Later ones could only be kept in place of those that they depend on.
  const int64_t pages =
      std::min(sequence.published,
               files_.limit_bytes() / std::max<int64_t>(1, decoder_.piece_bytes(PieceKind::page)));
  if (pages == 0) return;
  Save save{id, prefix_of(std::span(sequence.tokens).first(pages * page_tokens), sequence.owner)};

  // Each piece counts as older than those before it, and so goes before any that it depends on.
  const auto now = std::filesystem::file_time_type::clock::now();
  std::vector<PrefixFiles::Stamped> all;
  std::set<std::string> listed;
  const auto list = [&](PrefixPiece piece, int64_t age) {
    const PrefixFiles::Stamped file{save.prefix.file_of(piece),
                                    now - std::chrono::microseconds(age)};
    if (!listed.insert(file.name).second) return;
    all.push_back(file);
    save.pieces.emplace_back(piece, file);
  };
  for (int64_t number = 0; number < pages; ++number) {
    list({PieceKind::page, number}, 2 * number);
    const int64_t end = (number + 1) * page_tokens;
    const bool is_end = is_last && (number + 1 == pages || end == sequence.states.published_at);
    if (!is_end && !sequence.save_points.contains(end)) continue;
    for (const PrefixPiece piece : cache_.needed_to_resume(number + 1)) {
      list(piece, (2 * number) + 1);
    }
  }
  files_.restamp(std::move(all));
  saves_.remove_if([&](const Save& other) { return other.sequence == id; });
  if (saves_.size() == most_waiting_saves) saves_.pop_front();
  saves_.push_back(std::move(save));
}

// What memory no longer has is left out.
void PrefixStore::go_on(Save& save) {
  const std::vector<int32_t> pages = pages_in_memory(save.prefix);
  for (; !save.pieces.empty() && files_.backlog() < most_backlog_bytes; save.pieces.pop_front()) {
    const auto& [piece, file] = save.pieces.front();
    if (piece.page_number >= std::ssize(pages)) continue;
    const std::optional<int32_t> number = cache_.find(piece, pages);
    if (!number || files_.is_being_written(file.name) || files_.has(file.name)) continue;
    PrefixFiles::Bytes bytes(decoder_.piece_bytes(piece.kind));
    decoder_.copy_piece({PieceCopy::Way::out_of_cache, piece.kind, *number}, bytes);
    files_.write(file, std::move(bytes));
  }
}

}  // namespace shardlm::serve
