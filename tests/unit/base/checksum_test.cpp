#include "base/checksum.h"

#include <gtest/gtest.h>

#include <set>
#include <vector>

namespace shardlm {
namespace {

TEST(Checksum, DiffersForEveryFlippedBitLengthAndSeed) {
  std::vector<std::byte> bytes(150);
  std::vector<uint64_t> sums{checksum_of(bytes, 1)};
  for (size_t size = 0; size <= bytes.size(); ++size) {
    sums.push_back(checksum_of(std::span(bytes).first(size)));
  }
  for (std::byte& byte : bytes) {
    for (unsigned bit = 0; bit < 8; ++bit) {
      byte = std::byte{1} << bit;
      sums.push_back(checksum_of(bytes));
    }
    byte = std::byte{0};
  }
  EXPECT_EQ(std::set(sums.begin(), sums.end()).size(), sums.size());
}

}  // namespace
}  // namespace shardlm
