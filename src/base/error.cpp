#include "base/error.h"

namespace shardlm {

void throw_broken_invariant(std::string_view what, std::source_location where) {
  const std::string_view path = where.file_name();
  throw std::logic_error(fmt::format("internal error at {}:{}: expected that {}",
                                     path.substr(path.rfind('/') + 1), where.line(), what));
}

}  // namespace shardlm
