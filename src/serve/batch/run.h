// Runs the lines of a prompt file on a Replier, and gives their results in the file's order, in
// memory that does not grow with the file.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "formats/data/prompt_file.h"
#include "infer/replier.h"
#include "serve/batch/task.h"

namespace shardlm::batch {

struct RunHooks {
  // A task's result, as it ends. If it has an error, the completion is empty.
  std::function<std::string(Task task, const Completion& completion)> format;
  // The next `count` results, joined.
  std::function<void(std::string_view results, int64_t count)> write;
  std::function<void()> on_token;
  // After each step. If it returns false, the lines that are not written yet are given up.
  std::function<bool()> goes_on;
};

void run_lines(Replier& replier, int64_t batch_size, PromptLines lines, TaskMaker& maker,
               const RunHooks& hooks);

}  // namespace shardlm::batch
