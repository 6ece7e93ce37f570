// Feeds each parser damaged inputs. SHARDLM_FUZZ_SECONDS runs each for that long in place of a
// fixed count, and SHARDLM_FUZZ_SEED picks other inputs.
#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <set>

#include "base/error.h"
#include "fuzz/mutator.h"
#include "fuzz/targets.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

constexpr int64_t brief_count = 2000;
constexpr size_t max_kept_inputs = 1000;

int64_t setting(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? 0 : std::stoll(text);
}

// Roughly which check refused an input: the message's last words before any advice.
std::string kind_of(std::string message) {
  message = message.substr(0, message.find("; "));
  std::erase_if(message, [](char letter) { return letter < 'a' || letter > 'z'; });
  return message.substr(message.size() - std::min<size_t>(message.size(), 12));
}

void fuzz(const FuzzTarget& target) {
  for (const std::string& seed : target.seeds) {
    ASSERT_NO_THROW(target.read(seed)) << seed;
  }
  const TempDir folder;
  std::cout << "A crash leaves its input in " << folder.path() << '\n' << std::flush;

  using Clock = std::chrono::steady_clock;
  const std::chrono::seconds duration(setting("SHARDLM_FUZZ_SECONDS"));
  const auto deadline = Clock::now() + duration;
  Mutator mutator(setting("SHARDLM_FUZZ_SEED"));
  std::vector<std::string> kept = target.seeds;
  std::set<std::string> refusals;
  int64_t count = 0;
  int64_t taken = 0;
  for (; duration.count() > 0 ? Clock::now() < deadline : count < brief_count; ++count) {
    const std::string input = mutator.next(count % 2 == 0 ? target.seeds : kept);
    folder.write("input", input);
    try {
      target.read(input);
      // Changes pile up in inputs that are still taken.
      if (kept.size() < max_kept_inputs) kept.push_back(input);
      kept[taken++ % kept.size()] = input;
    } catch (const InputError& error) {
      refusals.insert(kind_of(error.what()));
    } catch (const std::exception& error) {
      FAIL() << error.what() << " for " << testing::PrintToString(input);
    }
  }
  std::cout << count << " inputs, " << taken << " taken, " << refusals.size()
            << " kinds of refusal\n";
  EXPECT_GT(taken, 0);
  EXPECT_GT(refusals.size(), 5);
}

TEST(Fuzz, Safetensors) {
  fuzz(safetensors_target());
}

TEST(Fuzz, Gguf) {
  fuzz(gguf_target());
}

TEST(Fuzz, Configs) {
  fuzz(configs_target());
}

TEST(Fuzz, EmbeddingRecipes) {
  fuzz(embedding_recipes_target());
}

TEST(Fuzz, DataSets) {
  fuzz(data_sets_target());
}

TEST(Fuzz, PackedData) {
  fuzz(packed_data_target());
}

TEST(Fuzz, Checkpoints) {
  fuzz(checkpoints_target());
}

TEST(Fuzz, Messages) {
  fuzz(messages_target());
}

TEST(Fuzz, PromptFiles) {
  fuzz(prompt_files_target());
}

TEST(Fuzz, Requests) {
  fuzz(requests_target());
}

TEST(Fuzz, Responses) {
  fuzz(responses_target());
}

}  // namespace
}  // namespace shardlm
