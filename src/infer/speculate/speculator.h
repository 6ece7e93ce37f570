// Speculative decoding: proposes drafts for a decoder's replies, as long as pays.
//
// It only ever hands the scheduler integers. The model samples each position as it would have
// anyway, and a drafted token is kept if it is that sample. So nothing here can change a reply.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "infer/speculate/reply_drafter.h"
#include "infer/speculate/step_costs.h"

namespace shardlm {

class Speculator {
 public:
  // It lives on rank 0, for as long as the decoder's cache. The network may be null. With a
  // `fixed_length`, every draft is as long as that if it can be, whatever that costs.
  explicit Speculator(TpDecoder& decoder, std::unique_ptr<DraftNetwork> network = nullptr,
                      std::optional<int64_t> fixed_length = std::nullopt);

  void begin(SequenceId id, const Request& request, int64_t max_tokens);
  // These two do nothing for a sequence that has ended.
  void follow(SequenceId id, int32_t token);
  void end(SequenceId id);

  // After a step's predictions have been sampled.
  void draft();

 private:
  struct Reply {
    SequenceId id = 0;
    ReplyDrafter* drafter = nullptr;
  };

  // A step with the likeliest of some drafted tokens.
  struct Outlook {
    int64_t drafts = 0;
    double least_chance = 1;
    double tokens_per_s = 0;
  };

  void find_ready();
  void draft_with_network(const StepRecord& step);
  // Those of `replies` for which the network's next step is worth its time.
  std::vector<Reply> worth_asking(std::vector<Reply> replies) const;
  // Returns by what share it hopes to raise the rate.
  double propose();

  // Of the ready replies' drafted tokens.
  std::vector<double> list_chances() const;
  Outlook best_outlook(std::vector<double> chances, double more_seconds) const;
  bool can_extend(const Reply& reply) const;

  TpDecoder& decoder_;
  std::unique_ptr<DraftNetwork> network_;
  std::optional<int64_t> fixed_length_;
  ReplyHistory history_;
  Acceptance acceptance_;
  StepCosts model_costs_;
  StepCosts network_costs_;
  // Of the network's guesses lately.
  double network_chance_;
  std::map<SequenceId, ReplyDrafter> drafters_;

  // The replies that the last step gave a token, those of them that get a draft, and the time that
  // drafting has taken since.
  std::set<SequenceId> followed_;
  std::vector<Reply> ready_;
  double spent_s_ = 0;
  // What guessing without a network has taken, beyond what it was worth.
  double debt_s_ = 0;
};

}  // namespace shardlm
