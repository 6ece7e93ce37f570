// Matches a call that throws InputError with given words in its message.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <string_view>

#include "base/error.h"

namespace shardlm {

inline auto refuses_with(std::string_view words) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(std::string(words)));
}

}  // namespace shardlm
