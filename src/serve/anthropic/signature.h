// The signature of a thinking block. Clients send it back as they got it, so it can carry a thought
// that they asked not to be shown. It is no secret and no proof.
#pragma once

#include <string>
#include <string_view>

namespace shardlm::serve::anthropic {

constexpr std::string_view signature_start = "shardlm:";

inline std::string signature_with(std::string_view thought) {
  return std::string(signature_start).append(thought);
}

// None is in another server's.
inline std::string_view thought_in(std::string_view signature) {
  return signature.starts_with(signature_start) ? signature.substr(signature_start.size()) : "";
}

}  // namespace shardlm::serve::anthropic
