#include "formats/files/mapped_file.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace shardlm {

MappedFile::MappedFile(const BinaryFile& file) {
  const auto size = static_cast<size_t>(file.size_bytes());
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (memory == MAP_FAILED) {
    throw InputError("{}: cannot be mapped: {}", file.path().string(),
                     std::generic_category().message(errno));
  }
  // Only advice, which file systems with large folios take.
  madvise(memory, size, MADV_HUGEPAGE);
  bytes_ = {static_cast<std::byte*>(memory), size};
}

MappedFile::~MappedFile() {
  munmap(bytes_.data(), bytes_.size());
}

bool MappedFile::fetch(std::span<std::byte> part) {
  // MADV_POPULATE_READ, which old headers lack. Kernels before 5.14 call it invalid.
  constexpr int populate_for_reading = 22;
  return madvise(part.data(), part.size(), populate_for_reading) == 0 || errno == EINVAL;
}

}  // namespace shardlm
