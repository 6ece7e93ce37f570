// A copy that writes past the caches.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardlm {

// For bytes that only another core will read. Where cores share no cache, as across chiplets or
// sockets, passing them through memory is several times faster than from cache to cache.
void stream_bytes(std::byte* target, const std::byte* source, int64_t count);

}  // namespace shardlm
