#include "base/memory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>

#include "base/integers.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::HasSubstr;

class MemoryBudgetTest : public testing::Test {
 protected:
  MemoryBudgetTest() { write("proc/meminfo", "MemFree:  1 kB\nMemAvailable:   1024000 kB\n"); }

  void write(const std::string& name, const std::string& text) const { root_.write(name, text); }

  void write_mib(const std::string& name, int64_t mib) const {
    write("sys/fs/cgroup/" + name, std::to_string(mib * mebibyte) + "\n");
  }

  void join_v2(const std::string& path) const {
    write("proc/self/cgroup", "0::" + path + "\n");
    write("proc/self/mountinfo", "3 2 0:4 / /sys/fs/cgroup rw shared:9 - cgroup2 none rw\n");
  }

  void join_v1(const std::string& path, const std::string& mounted_subtree) const {
    write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:" + path + "\n0::/\n");
    write("proc/self/mountinfo",
          "3 2 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
          "4 2 0:5 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
          "5 2 0:6 " +
              mounted_subtree + " /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
  }

  MemoryBudget budget() const { return host_memory_budget(root_.path()); }
  int64_t available_mib() const { return budget().available_bytes / mebibyte; }

 private:
  TempDir root_;
};

TEST_F(MemoryBudgetTest, IsTheHostsWithoutCgroups) {
  EXPECT_EQ(available_mib(), 1000);
  EXPECT_THAT(budget().limited_by, HasSubstr("host"));
}

TEST_F(MemoryBudgetTest, IsTheHostsUnderAbsentOrLooseLimits) {
  join_v2("/a/b");
  write("sys/fs/cgroup/a/b/memory.max", "max\n");
  write_mib("a/memory.max", 5000);
  EXPECT_EQ(available_mib(), 1000);

  join_v1("/a", "/");
  write("sys/fs/cgroup/memory/a/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(available_mib(), 1000);
}

TEST_F(MemoryBudgetTest, CountsPageCacheButNotSharedMemoryAsAvailable) {
  join_v2("/job:1");
  write_mib("job:1/memory.max", 500);
  write_mib("job:1/memory.current", 400);
  write("sys/fs/cgroup/job:1/memory.stat",
        "file 7340032\nshmem 4194304\ninactive_file 1048576\nactive_file 2097152\n");
  EXPECT_EQ(available_mib(), 103);
  EXPECT_THAT(budget().limited_by, HasSubstr("limit of 500 MiB"));
}

TEST_F(MemoryBudgetTest, IsSetByTheAncestorWithLeastLeft) {
  join_v2("/slurm/job/step");
  write_mib("slurm/job/step/memory.max", 300);
  write_mib("slurm/job/memory.high", 800);
  write_mib("slurm/job/memory.current", 600);
  write_mib("slurm/memory.max", 900);
  EXPECT_EQ(available_mib(), 200);
}

TEST_F(MemoryBudgetTest, IsNeverNegative) {
  join_v2("/");
  write_mib("memory.max", 100);
  write_mib("memory.current", 101);
  EXPECT_EQ(budget().available_bytes, 0);
}

TEST_F(MemoryBudgetTest, FindsAContainersLimitWhenItsPathIsOutOfSight) {
  write_mib("memory.max", 64);
  for (const char* path : {"/", "/docker/abc", "/../../elsewhere"}) {
    join_v2(path);
    EXPECT_EQ(available_mib(), 64) << path;
  }
}

TEST_F(MemoryBudgetTest, ReadsV1BelowAContainersMount) {
  join_v1("/docker/abc/inner", "/docker/abc");
  write_mib("memory/memory.limit_in_bytes", 700);
  write_mib("memory/inner/memory.limit_in_bytes", 300);
  write_mib("memory/inner/memory.usage_in_bytes", 100);
  write("sys/fs/cgroup/memory/inner/memory.stat", "inactive_file 0\ntotal_inactive_file 1048576\n");
  EXPECT_EQ(available_mib(), 201);
}

TEST_F(MemoryBudgetTest, ReadsAV1LimitSetAboveTheMount) {
  join_v1("/pod/abc", "/pod/abc");
  write("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 33554432\n");
  EXPECT_EQ(available_mib(), 32);
}

TEST(MemoryTest, ThisHostHasABudget) {
  EXPECT_GT(host_memory_budget().available_bytes, 0);
}

TEST(MemoryTest, ThePeakOutlastsTheMemory) {
  const int64_t bytes = peak_resident_bytes() + (16 * mebibyte);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  std::memset(memory, 1, bytes);
  munmap(memory, bytes);
  EXPECT_GE(peak_resident_bytes(), bytes);
}

}  // namespace
}  // namespace shardlm
