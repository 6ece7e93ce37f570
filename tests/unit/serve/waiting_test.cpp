// Neither a large task nor an unread log makes others wait.
#include <gmock/gmock.h>

#include <chrono>
#include <future>
#include <mutex>
#include <string>

#include "serve/log_writer.h"
#include "serve/work_queue.h"

namespace shardlm {
namespace {

TEST(SizedQueues, RunsASmallTaskWhileLargerOnesWait) {
  std::promise<void> small;
  const std::shared_future<void> done = small.get_future();
  SizedQueues queues(100);
  for (int round = 0; round < 6; ++round) {
    for (const size_t bytes : {101, 100'000})
      queues.post(bytes, [done] { done.wait_for(std::chrono::minutes(5)); });
  }
  queues.post(100, [&] { small.set_value(); });
  EXPECT_EQ(done.wait_for(std::chrono::minutes(1)), std::future_status::ready);
}

TEST(LogWriter, DropsLinesWhileNobodyReadsAndSaysSo) {
  std::promise<void> reader;
  std::promise<std::string> last_line;
  std::once_flag once;
  LogWriter log([&, reads = reader.get_future().share()](std::string_view text) {
    reads.wait();
    const size_t note = text.find("note");
    if (note == std::string_view::npos) return;
    std::call_once(once, [&] { last_line.set_value(std::string(text.substr(note))); });
  });
  log.add("first");
  for (int line = 0; line < 3; ++line)
    log.add(std::string(2'000'000, 'x'));
  reader.set_value();
  EXPECT_THAT(last_line.get_future().get(), testing::HasSubstr("lines were dropped"));
}

}  // namespace
}  // namespace shardlm
