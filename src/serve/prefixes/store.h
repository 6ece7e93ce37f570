// Keeps the prefix cache on rank 0's disk, and brings back what a prompt has there before it is
// read.
//
// Each page, window page and state is a file, named by a hash of the model, the salt and all the
// tokens up to it. The work is done a little at a time between steps, on the engine's thread.
#pragma once

#include <chrono>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "infer/request.h"
#include "infer/tp_decoder.h"
#include "serve/prefixes/files.h"

namespace shardlm::serve {

class PrefixStore {
 public:
  // `identities` are identify_cached_bits()'.
  PrefixStore(TpDecoder& decoder, std::vector<std::string> identities,
              PrefixCacheSettings settings);
  PrefixStore(const PrefixStore&) = delete;
  PrefixStore& operator=(const PrefixStore&) = delete;
  ~PrefixStore();

  // Begins to load what the disk has of the prompt, and memory lacks. The result expires when that
  // is over. It is given up once `wanted` has expired.
  std::weak_ptr<void> load(const Request& request, std::weak_ptr<void> wanted);

  // Whether the next load waits for other requests to give up pages. What was loaded without room
  // for all of its prompt would be evicted before its use.
  bool waits_for_room() const;

  // After each step: finds what the running sequences have added to the cache.
  void note_progress();

  bool is_idle() const { return loads_.empty() && saves_.empty(); }
  // If not, all that is left waits for the disk.
  bool can_work() const;
  // With no step under way. It loads for about that long, or to the end of one prompt, which must
  // take its pages before the next call. It also saves what the disk can take soon.
  void work(std::chrono::steady_clock::duration time);

  int64_t loaded_tokens() const { return loaded_tokens_; }

 private:
  // Whole pages of tokens.
  struct Prefix {
    std::vector<int32_t> tokens;
    Owner owner;
    // One for each page.
    std::vector<std::string> hashes;

    std::string file_of(PrefixPiece piece) const;
  };

  struct Load {
    Prefix prefix;
    std::weak_ptr<void> wanted;
    bool is_planned = false;
    // The first of them are being read.
    std::deque<PrefixPiece> pieces;
    std::deque<std::future<std::optional<PrefixFiles::Bytes>>> reads;
    // A state and a window are looked for only at so many pages, or fewer.
    int64_t most_pages = 0;
  };

  struct Save {
    SequenceId sequence = 0;
    Prefix prefix;
    std::deque<std::pair<PrefixPiece, PrefixFiles::Stamped>> pieces;
  };

  Prefix prefix_of(std::span<const int32_t> tokens, const Owner& owner) const;
  std::vector<int32_t> pages_in_memory(const Prefix& prefix) const;

  bool has_room_for(const Prefix& prefix) const;
  // These two return whether there is anything to load.
  bool plan(Load& load) const;
  bool plan_resumption(Load& load) const;
  // Returns false if the time ran out first.
  bool go_on(Load& load, std::chrono::steady_clock::time_point deadline);

  void plan_save(SequenceId id, const Sequence& sequence, bool is_last);
  void go_on(Save& save);

  TpDecoder& decoder_;
  SequenceCache& cache_;
  std::vector<std::string> identities_;
  PrefixFiles files_;
  std::deque<std::shared_ptr<Load>> loads_;
  std::list<Save> saves_;
  // For each running sequence, how many of its pages a save has been planned for.
  std::map<SequenceId, int64_t> planned_pages_;
  int64_t loaded_tokens_ = 0;
};

}  // namespace shardlm::serve
