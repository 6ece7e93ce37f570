// Keys of config.json that change a model's results in some implementation, and not here.
// transformers ignores most of them, but a model that has one was made with code that did not.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "formats/json/json_object.h"
#include "model/spec.h"

namespace shardlm {

// These accept a key that is left out or null, and refuse any other value than ours.
void require_switch(const JsonObject& config, std::string_view key, bool ours);
void require_number(const JsonObject& config, std::string_view key, double ours);
void require_choice(const JsonObject& config, std::string_view key,
                    std::initializer_list<std::string_view> ours);

// For a family that has no sliding window, and a context of `max_positions`.
void refuse_sliding_window(const JsonObject& config, int64_t max_positions);

// The keys that `spec`'s family does not implement, and those that contradict what `spec` computes.
void refuse_unimplemented_keys(const JsonObject& config, const ModelSpec& spec);

// Those that are not among `read`, and whose names speak of the architecture.
void refuse_unknown_keys(const JsonObject& config, const std::set<std::string>& read);

}  // namespace shardlm
