#include "formats/files/durable_file.h"

#include <gmock/gmock.h>

#include <string>

#include "formats/json/json_file.h"
#include "support/file_size_limit.h"
#include "support/files_in.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(DurableFile, ReplacesTheOldFileOnlyWhenPublished) {
  const TempDir folder;
  const auto path = folder.write("file", "old");
  DurableFile file(path);
  file.write(std::as_bytes(std::span("new", 3)));
  file.finish();
  EXPECT_EQ(read_text_file(path), "old");
  file.publish();
  EXPECT_EQ(read_text_file(path), "new");
  EXPECT_THAT(files_in(folder.path()), ElementsAre("file"));
}

TEST(DurableFile, LeavesNothingBehindWhenAWriteFails) {
  const TempDir folder;
  const auto path = folder.write("file", "old");
  const auto write_too_much = [&] {
    const FileSizeLimit limit(100);
    write_durably(path, std::string(101, 'x'));
  };
  EXPECT_THAT(write_too_much, testing::ThrowsMessage<WriteError>(HasSubstr(path.string())));
  EXPECT_EQ(read_text_file(path), "old");
  EXPECT_THAT(files_in(folder.path()), ElementsAre("file"));
}

TEST(DurableFile, NeverWritesThroughALink) {
  const TempDir folder;
  const auto other = folder.write("other", "precious");
  create_symlink(other, folder.path() / "file");
  create_symlink(other, folder.path() / "file.partial");
  write_durably(folder.path() / "file", "new");
  EXPECT_EQ(read_text_file(folder.path() / "file"), "new");
  EXPECT_EQ(read_text_file(other), "precious");
}

TEST(DurableFile, CreatesNestedFoldersAndNamesAFileInTheWay) {
  const TempDir folder;
  create_folder_durably(folder.path() / "a/b/");
  EXPECT_TRUE(is_directory(folder.path() / "a/b"));
  const auto file = folder.write("file", "");
  EXPECT_THAT([&] { create_folder_durably(file / "below"); },
              testing::ThrowsMessage<WriteError>(HasSubstr(file.string())));
}

}  // namespace
}  // namespace shardlm
