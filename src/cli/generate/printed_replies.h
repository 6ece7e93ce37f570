// `generate` without --output. Each of these loads the model, and prints to standard output.
#pragma once

#include <filesystem>

#include "cli/generate/generate_run.h"

namespace shardlm {

// As it is written.
void print_reply(const GenerateRun& run, chat::Prompt prompt);

// In the file's order. Every line is checked first, and a bad one is refused.
void print_replies(const GenerateRun& run, const std::filesystem::path& input);

}  // namespace shardlm
