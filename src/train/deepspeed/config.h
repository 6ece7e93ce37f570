// A DeepSpeed configuration file, with the meaning that DeepSpeed and transformers give it.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "train/settings.h"

namespace shardlm {

struct DeepSpeedFile {
  // For messages.
  std::string name;
  std::string text;
};

// Such as "--lr".
using FlagNames = std::set<std::string, std::less<>>;

// Changes `settings` as the file says, and returns notices for the user. What the file calls "auto"
// keeps its value. Throws InputError for a key that would change the result and is not implemented,
// or that disagrees with one of the `given` flags.
std::vector<std::string> apply_deepspeed_config(const DeepSpeedFile& file, int ranks,
                                                const FlagNames& given, TrainSettings& settings);

}  // namespace shardlm
