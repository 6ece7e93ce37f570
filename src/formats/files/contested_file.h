// A file that any number of processes may set out to write at once, and that any one's bytes would
// serve. It appears whole or not at all. The writer holds a lock on its temporary file, so one that
// a killed process left can be told from one that is growing.
#pragma once

#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <span>
#include <string_view>

namespace shardlm {

// Writes the parts end to end, in place of any file of that name, unless another process is doing
// so. Throws WriteError. On a file system without locks writers may mix, so readers need a
// checksum.
void write_unless_contested(const std::filesystem::path& path,
                            std::initializer_list<std::span<const std::byte>> parts);

// Removes what dead writers left of the folder's files whose names end in `suffix`, if it may.
void remove_abandoned(const std::filesystem::path& folder, std::string_view suffix);

}  // namespace shardlm
