// Under --overwrite, the earlier run stays whole until the new one has a checkpoint. Meanwhile the
// folder has parts of both, and a mark says which run is the new one.
#pragma once

#include <filesystem>
#include <string_view>

namespace shardlm {

// Leaves the mark, and moves the earlier metrics out of the way. `successor` describes the new run.
void set_run_aside(const std::filesystem::path& output, std::string_view successor);

bool is_set_aside_for(const std::filesystem::path& output, std::string_view successor);

// These two end that state, and do nothing outside it: for the earlier run, or for the new one.
void bring_run_back(const std::filesystem::path& output);
void forget_run_set_aside(const std::filesystem::path& output);

}  // namespace shardlm
