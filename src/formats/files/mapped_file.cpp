#include "formats/files/mapped_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

#include "base/error.h"

namespace shardlm {
namespace {

int advise_pages_of(std::span<std::byte> part, int advice) {
  static const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = reinterpret_cast<uintptr_t>(part.data()) % page_bytes;
  return madvise(part.data() - lead, lead + part.size(), advice);
}

}  // namespace

MappedFile::MappedFile(const BinaryFile& file, Access access) {
  const auto size = static_cast<size_t>(file.size_bytes());
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (memory == MAP_FAILED) {
    throw InputError("{}: cannot be mapped: {}", file.path().string(),
                     std::generic_category().message(errno));
  }
  // Only advice. File systems with large folios take that for huge pages.
  madvise(memory, size, access == Access::whole ? MADV_HUGEPAGE : MADV_RANDOM);
  bytes_ = {static_cast<std::byte*>(memory), size};
}

MappedFile::~MappedFile() {
  munmap(bytes_.data(), bytes_.size());
}

void MappedFile::foresee(std::span<std::byte> part) {
  advise_pages_of(part, MADV_WILLNEED);
}

bool MappedFile::fetch(std::span<std::byte> part) {
  // MADV_POPULATE_READ, which old headers lack. Kernels before 5.14 call it invalid, and a sandbox
  // may forbid it. Only these errors speak of the file.
  constexpr int populate_for_reading = 22;
  return advise_pages_of(part, populate_for_reading) == 0 ||
         (errno != EFAULT && errno != EHWPOISON);
}

}  // namespace shardlm
