// The flags that several subcommands have in common. Each is bound to a setting of runtime/.
#pragma once

#include <optional>
#include <string>

#include "cli/flags.h"
#include "cli/host_flags.h"
#include "runtime/rank.h"

namespace shardlm {

struct ModelSettings;
struct ReplySettings;

// Also sets `model` to the default.
void add_model_flag(Flags& flags, std::string& model);
void add_model_flag(Flags& flags, std::optional<std::string>& model);
// --model and --weights, and those of --kv, --adapter and --weight-cache that are not `left_out`.
void add_model_flags(Flags& flags, ModelSettings& model, const FlagNames& left_out = {});
// Also sets the draft to "auto".
void add_draft_flag(Flags& flags, ModelSettings& model);
void add_reply_flags(Flags& flags, ReplySettings& reply);
void add_json_flag(Flags& flags, bool& json);
void add_isa_flag(Flags& flags, std::optional<Isa>& isa);

// --ranks, --split and --stages.
struct CutFlags : CutSettings {
  void add_to(Flags& flags);
  // Only inference has stages.
  void add_stages_to(Flags& flags);
};

// The cut, and where and how the ranks run.
struct JobFlags : ComputeSettings {
  CutFlags cut;
  HostFlags hosts;
  // The file for the trace, or empty for the table alone.
  std::optional<std::string> profile;
  std::optional<int> min_ranks;

  void add_to(Flags& flags);
  void add_profile_to(Flags& flags);
  void add_min_ranks_to(Flags& flags);
};

}  // namespace shardlm
