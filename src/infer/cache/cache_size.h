// What a model's cache consists of, and how much of each kind some work calls for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "device/storage.h"
#include "infer/step/step_plan.h"

namespace shardlm {

struct ModelSpec;

struct Window {
  // As in Attention::window, but never 0.
  int64_t tokens = 1;

  // The number of the first page that the token at `position` sees.
  constexpr int64_t first_page(int64_t position) const {
    return std::max<int64_t>(0, position + 1 - tokens) / page_tokens;
  }
  // The most pages that a token sees.
  constexpr int64_t pages() const { return divide_up(tokens - 1, page_tokens) + 1; }
};

struct CacheShape {
  // The widest of the local layers' windows.
  std::optional<Window> window;
  bool is_recurrent = false;
  // As in LayerTraits.
  int64_t earlier_ids = 0;
};

CacheShape cache_shape_of(const ModelSpec& spec);

enum class PieceKind : int32_t { page, window_page, state };

struct CacheSize {
  // Every sequence has these, even in a model where no layer stores anything in them.
  int64_t pages = 0;
  int64_t window_pages = 0;
  int64_t states = 0;
  bool operator==(const CacheSize&) const = default;
};

// Slots in the cache are numbered in 32 bits.
constexpr int64_t max_kv_pages = std::numeric_limits<int32_t>::max() / page_tokens;

struct KvDemand {
  // The longest sequence that must be possible.
  int64_t least_tokens = 1;
  // More would go unused.
  int64_t most_pages = 1;
  // How many pages may take up memory only in case their tokens come again.
  int64_t idle_pages = max_kv_pages;
  // How many sequences run at a time, within the step's limits.
  int64_t least_sequences = 1;
  int64_t most_sequences = max_kv_pages;
  // For how many prefixes to keep a state and a window, in case their tokens come again.
  int64_t saved_prefixes = 0;
  // In place of all that.
  std::optional<CacheSize> exactly;
};

// The saved prefixes of one conversation: two near the prompt's end, and the reply's latest two.
constexpr int64_t conversation_prefixes = 4;

// For so many sequences of this length, all at once.
KvDemand demand_of_batch(int64_t sequences, int64_t tokens);

// The sizes that would serve a demand.
struct CacheRange {
  // The window pages in these are for any number of pages, and with_pages cuts them down.
  CacheSize least;
  CacheSize most;
  CacheSize idle;

  // The least that goes with so many pages.
  CacheSize with_pages(int64_t pages) const {
    return {pages, std::min(pages, least.window_pages), least.states};
  }
  CacheSize smallest() const { return with_pages(least.pages); }
};

CacheRange cache_range(CacheShape shape, const KvDemand& demand, StepLimits limits);

}  // namespace shardlm
