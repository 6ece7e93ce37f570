// Passes text to the bridge, and turns its results into strings and exceptions.
#pragma once

#include <bridge.h>

#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"

namespace shardlm {

inline BridgeText bridge_text(std::string_view text) {
  return {text.data(), text.size()};
}

// Frees the result and returns its output, or throws InputError("origin: failure: message").
inline std::string take_output(BridgeResult result, std::string_view origin,
                               std::string_view failure) {
  const auto release = [](const BridgeResult* owned) { bridge_result_free(*owned); };
  const std::unique_ptr<BridgeResult, decltype(release)> owner(&result, release);
  const std::string_view output(result.data, result.size);
  // A parser's message may quote any amount of its input.
  if (!result.ok) throw InputError("{}: {}: {:.500}", origin, failure, output);
  return std::string(output);
}

}  // namespace shardlm
