// The parsers of users' bytes, each behind one function.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

struct FuzzTarget {
  // Inputs that it takes.
  std::vector<std::string> seeds;
  // May throw InputError, and nothing else.
  std::function<void(std::string_view)> read;
};

FuzzTarget safetensors_target();
FuzzTarget gguf_target();
FuzzTarget configs_target();
FuzzTarget data_sets_target();
FuzzTarget checkpoints_target();
FuzzTarget requests_target();

}  // namespace shardlm
