// The fastest reader of memory that we know how to write, which limits.py builds for this
// processor.
#include <cstddef>
#include <cstdint>

namespace {

using Line = uint64_t __attribute__((vector_size(64)));

}  // namespace

// Reads `streams` equal parts of the lines side by side, as one stream alone leaves a core's
// prefetchers idle. With `ahead` above 0, it also fetches the line that many further on
// into the second-level cache, which has room for more open requests than the first.
extern "C" uint64_t read_memory(const Line* lines, size_t count, size_t streams, size_t ahead) {
  const size_t part = count / streams;
  Line sum{};
  for (size_t index = 0; index < part; index += 2) {
    for (const Line* line = lines + index; line < lines + streams * part; line += part) {
      if (ahead > 0) {
        __builtin_prefetch(line + ahead, 0, 2);
        __builtin_prefetch(line + ahead + 1, 0, 2);
      }
      sum ^= line[0] ^ line[1];
    }
  }
  return sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}
