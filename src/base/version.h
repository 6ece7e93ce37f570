// The program's version, which CMakeLists.txt sets.
#pragma once

#include <string_view>

namespace shardlm {

constexpr std::string_view program_version() {
  return SHARDLM_VERSION;
}

}  // namespace shardlm
