// The store in which huggingface_hub keeps one copy of a file for all repositories, data sets too.
// A repository's blob is then a link to blobs/HA/HASH. HASH.refs lists such links, and HASH.lock is
// held while one is made. We only read from the store, and remove.
#pragma once

#include <filesystem>
#include <set>

namespace shardlm {

using PathSet = std::set<std::filesystem::path>;

// What a link names, which may be a link again, in a canonical folder. Empty if it is no link.
std::filesystem::path target_of(const std::filesystem::path& link);

// Whether it is a place in the store of that cache, of a version that we know. Both are canonical.
bool is_shared_blob(const std::filesystem::path& root, const std::filesystem::path& path);

// Those of `blobs` that no links but `leaving` lead to. None if a repository is closed to us.
PathSet unused_shared_blobs(const std::filesystem::path& root, PathSet blobs,
                            const PathSet& leaving);

// Removes one of those, unless a download has linked to it since, and returns whether it did.
bool remove_shared_blob(const std::filesystem::path& root, const std::filesystem::path& blob,
                        const PathSet& leaving);

}  // namespace shardlm
