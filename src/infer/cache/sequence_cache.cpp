#include "infer/cache/sequence_cache.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace shardlm {
namespace {

int32_t last_published_page(const Sequence& sequence) {
  return sequence.published == 0 ? PagePool::root : sequence.pages[sequence.published - 1];
}

std::span<const int32_t> tokens_of_page(std::span<const int32_t> tokens, int64_t page_number) {
  return tokens.subspan(page_number * page_tokens, page_tokens);
}

}  // namespace

SequenceCache::SequenceCache(CacheShape shape, CacheSize size, CacheSize idle)
    : pages_(size.pages, idle.pages), earlier_ids_(shape.earlier_ids) {
  if (shape.window) windows_.emplace(*shape.window, size.window_pages, idle.window_pages);
  if (shape.is_recurrent) states_.emplace(size.states, idle.states);
  if (!windows_ && !states_) return;
  int64_t saved = states_ ? idle.states : max_kv_pages;
  // With as many as the other pages, any number of windows fit.
  if (shape.window && idle.window_pages < idle.pages)
    saved = std::min(saved, idle.window_pages / shape.window->pages());
  most_fallback_points_ = (saved - conversation_prefixes) / 2;
}

int64_t SequenceCache::find_resumable(Sequence& sequence) const {
  const int64_t most_pages = sequence.first_predicting() / page_tokens;
  if (sequence.cached % page_tokens != 0 || sequence.published >= most_pages) {
    return sequence.cached;
  }
  std::vector<int32_t> known(sequence.pages.begin(), sequence.pages.begin() + sequence.published);
  find_pages(std::span(sequence.tokens).first(most_pages * page_tokens), sequence.owner, known);
  if (std::ssize(known) > sequence.published) {
    sequence.expect_to_resume_at(std::ssize(known) * page_tokens);
  }
  while (std::ssize(known) > sequence.published && !can_resume(known)) {
    known.pop_back();
  }
  return std::ssize(known) * page_tokens;
}

void SequenceCache::find_pages(std::span<const int32_t> tokens, const Owner& owner,
                               std::vector<int32_t>& known) const {
  const std::string tree = owner.cache_tree();
  while (std::ssize(known) < std::ssize(tokens) / page_tokens) {
    const std::optional<int32_t> page =
        pages_.find(known.empty() ? PagePool::root : known.back(),
                    tokens_of_page(tokens, std::ssize(known)), tree);
    if (!page) break;
    known.push_back(*page);
  }
}

std::vector<PrefixPiece> SequenceCache::needed_to_resume(int64_t pages) const {
  std::vector<PrefixPiece> pieces;
  if (states_) pieces.push_back({PieceKind::state, pages - 1});
  if (!windows_) return pieces;
  for (int64_t page = windows_->window().first_page(pages * page_tokens); page < pages; ++page) {
    pieces.push_back({PieceKind::window_page, page});
  }
  return pieces;
}

std::optional<int32_t> SequenceCache::find(PrefixPiece piece,
                                           std::span<const int32_t> pages) const {
  const int32_t page = pages[piece.page_number];
  if (piece.kind == PieceKind::page) return page;
  return (piece.kind == PieceKind::state ? states_.value().pool() : windows_.value().pool())
      .find(pages_.prefix_of(page));
}

bool SequenceCache::add(PrefixPiece piece, std::span<const int32_t> tokens, const Owner& owner,
                        const std::function<void(int32_t)>& fill) {
  const int64_t end = (piece.page_number + 1) * page_tokens;
  std::vector<int32_t> known;
  find_pages(tokens.first(end), owner, known);
  if (std::ssize(known) > piece.page_number) {
    if (find(piece, known)) return true;
    return (piece.kind == PieceKind::state ? states_.value().pool() : windows_.value().pool())
        .add_idle(pages_.prefix_of(known.back()), end, fill);
  }
  if (piece.kind != PieceKind::page || std::ssize(known) < piece.page_number) return false;
  return pages_.add_idle(known, tokens_of_page(tokens, piece.page_number), owner.cache_tree(),
                         fill);
}

bool SequenceCache::can_resume(std::span<const int32_t> pages) const {
  return std::ranges::all_of(needed_to_resume(std::ssize(pages)),
                             [&](PrefixPiece piece) { return find(piece, pages).has_value(); });
}

void SequenceCache::resume(Sequence& sequence, int64_t position) {
  if (position == sequence.cached) return;
  for (; sequence.published < position / page_tokens; ++sequence.published) {
    const int32_t page =
        pages_
            .share(last_published_page(sequence),
                   tokens_of_page(sequence.tokens, sequence.published), sequence.owner.cache_tree())
            .value();
    if (sequence.published == std::ssize(sequence.pages)) {
      sequence.pages.push_back(page);
    } else {
      pages_.release(std::exchange(sequence.pages[sequence.published], page));
    }
  }
  sequence.cached = position;
  sequence.expect_to_resume_at(position);
  if (windows_) windows_->resume(sequence, pages_);
  if (states_) states_->resume(sequence, pages_.prefix_of(last_published_page(sequence)));
}

bool SequenceCache::can_provide(const Sequence& sequence) const {
  invariant(sequence.needed_pages() <= pages_.capacity(), "a sequence fits the KV cache");
  return sequence.needed_pages() - std::ssize(sequence.pages) <= pages_.available() &&
         (!windows_ || windows_->can_provide(sequence)) &&
         (!states_ || states_->can_provide(sequence));
}

void SequenceCache::provide(Sequence& sequence, StepPlan& plan) {
  while (std::ssize(sequence.pages) < sequence.needed_pages()) {
    sequence.pages.push_back(pages_.take(plan.wiped_pages));
  }
  if (windows_) windows_->provide(sequence);
  if (states_) states_->provide(sequence);
}

int64_t SequenceCache::stretch(Sequence& sequence, int64_t end, StepPlan& plan) {
  if (states_) end = std::min(end, RecurrentStates::draft_limit(sequence));
  while (std::ssize(sequence.pages) * page_tokens < end && pages_.available() > 0) {
    sequence.pages.push_back(pages_.take(plan.wiped_pages));
  }
  end = std::min(end, std::ssize(sequence.pages) * page_tokens);
  return windows_ ? windows_->stretch(sequence, end) : end;
}

int64_t SequenceCache::add_run(Sequence& sequence, int64_t end, StepPlan& plan) {
  if (windows_) end = windows_->stretch(sequence, end);
  if (states_) end = states_->add_run(sequence, end, plan);
  if (windows_) windows_->add_run(sequence, end, plan);
  const int64_t begin = sequence.read();
  for (int64_t position = std::max<int64_t>(0, begin - earlier_ids_); position < begin;
       ++position) {
    plan.earlier_ids.push_back(sequence.token_at(position));
  }
  plan.pages.insert(plan.pages.end(), sequence.pages.begin(),
                    sequence.pages.begin() + divide_up(end, page_tokens));
  return end;
}

void SequenceCache::publish(Sequence& sequence) {
  for (; sequence.published < sequence.cached / page_tokens; ++sequence.published) {
    int32_t& page = sequence.pages[sequence.published];
    page = pages_.publish(page, last_published_page(sequence),
                          tokens_of_page(sequence.tokens, sequence.published),
                          sequence.owner.cache_tree());
    if (windows_) windows_->publish(sequence, sequence.published, pages_.prefix_of(page));
  }
  if (windows_) windows_->slide(sequence);
  if (states_) states_->publish(sequence, pages_);
  if (sequence.cached_drafts > 0) return;
  if (windows_) windows_->cut_back(sequence);
  for (; std::ssize(sequence.pages) > sequence.needed_pages(); sequence.pages.pop_back()) {
    pages_.release(sequence.pages.back());
  }
}

void SequenceCache::release(Sequence& sequence) {
  if (windows_) windows_->release(sequence);
  if (windows_) windows_->weigh(sequence, pages_);
  if (states_) states_->release(sequence, pages_);
  if (windows_ || states_) weigh_other_branches(sequence);
  for (const int32_t page : std::views::reverse(sequence.pages)) {
    pages_.release(page);
  }
  sequence.pages.clear();
  sequence.cached = 0;
  sequence.cached_drafts = 0;
  sequence.ends_in_draft = false;
  sequence.published = 0;
}

// What an earlier sequence has beyond where this one left it, such as a reply that the template
// rewrote, spares only the way from there.
void SequenceCache::weigh_other_branches(const Sequence& sequence) {
  constexpr size_t most_branches = 32;
  if (sequence.published == 0) return;
  std::vector<PrefixId> own(sequence.published);
  std::ranges::transform(std::span(sequence.pages).first(own.size()), own.begin(),
                         [&](int32_t page) { return pages_.prefix_of(page); });
  std::erase_if(branches_, [&](const std::vector<PrefixId>& other) {
    const std::span beyond(std::ranges::mismatch(other, own).in1, other.end());
    if (beyond.size() == other.size()) return false;
    const auto limit_in = [&](SharedPool<PrefixId>& pool) {
      for (const PrefixId prefix : beyond) {
        if (const auto piece = pool.find(prefix))
          pool.limit_worth(*piece, std::ssize(beyond) * page_tokens);
      }
    };
    if (states_) limit_in(states_->pool());
    if (windows_) limit_in(windows_->pool());
    return beyond.empty();
  });
  if (branches_.size() == most_branches) branches_.pop_front();
  branches_.push_back(std::move(own));
}

void SequenceCache::forget_idle() {
  pages_.forget_idle();
  if (windows_) windows_->forget_idle();
  if (states_) states_->forget_idle();
}

// Nothing else needs wiping: a slot is written whole, and see ModelShard for a window's pages.
void SequenceCache::distrust_unused() {
  forget_idle();
  pages_.distrust_unused();
}

CacheSize SequenceCache::used() const {
  return {pages_.used(), windows_ ? windows_->used() : 0, states_ ? states_->used() : 0};
}

}  // namespace shardlm
