#include "serve/batch/run.h"

#include <map>
#include <utility>

namespace shardlm::batch {
namespace {

// Of results that wait for an earlier line's. So many keep the batch full beside a reply that is
// some hundred times as long as the others.
constexpr int64_t most_waiting_results = 16384;
constexpr int64_t most_waiting_bytes = 32 * mebibyte;

}  // namespace

void run_lines(Replier& replier, int64_t batch_size, PromptLines lines, TaskMaker& maker,
               const RunHooks& hooks) {
  struct Open {
    Task task;
    RequestId request = 0;
  };
  // Both by the line's place among those of this run.
  std::map<size_t, Open> open;
  std::map<size_t, std::string> finished;
  int64_t finished_bytes = 0;
  size_t started = 0;
  size_t written = 0;

  const auto finish = [&](size_t index, const Completion& completion) {
    finished_bytes += std::ssize(
        finished[index] = hooks.format(std::move(open.extract(index).mapped().task), completion));
  };
  const Listener listener{
      .on_token = [&](size_t, const ScoredToken&, std::string_view) { hooks.on_token(); },
      .on_finish = finish,
      .on_error =
          [&](size_t index, const std::string& message) {
            open.at(index).task.error = message;
            finish(index, {});
          }};
  const auto start = [&](const TextLine& line) {
    const size_t index = started++;
    auto& [task, request] = open[index] = {maker.task_for(line)};
    task.place = started;
    maker.add_grammar(task);
    if (!task.error.empty()) return finish(index, {});
    request = replier.start(task.request, listener, index);
  };
  const auto has_room = [&] {
    return std::ssize(open) < batch_size && std::ssize(finished) < most_waiting_results &&
           finished_bytes < most_waiting_bytes;
  };
  const auto write_ready = [&] {
    std::string results;
    const size_t first = written;
    for (; finished.contains(written); ++written)
      results += finished.extract(written).mapped();
    finished_bytes -= std::ssize(results);
    if (written > first) hooks.write(results, static_cast<int64_t>(written - first));
  };

  std::optional<TextLine> next = lines.next();
  while (next || !open.empty()) {
    for (; next && has_room(); next = lines.next())
      start(*next);
    if (!replier.is_idle()) replier.step();
    write_ready();
    if (!hooks.goes_on()) break;
  }
  for (const auto& [index, given_up] : open)
    replier.cancel(given_up.request);
}

}  // namespace shardlm::batch
