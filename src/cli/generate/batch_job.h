// `generate --output`: a batch whose results go to a file, and which can be stopped and resumed.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cli/generate/generate_run.h"
#include "serve/batch/output_file.h"

namespace shardlm {

struct BatchJobFiles {
  std::filesystem::path input;
  std::filesystem::path output;
  batch::Earlier earlier = batch::Earlier::refuse;
  std::optional<std::string> adapter;
};

// Throws Failure if a signal stops it.
void run_batch_job(const GenerateRun& run, const BatchJobFiles& files);

}  // namespace shardlm
