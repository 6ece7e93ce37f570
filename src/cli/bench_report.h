// The benchmark's results as JSON, and that JSON as a table or CSV.
#pragma once

#include <span>
#include <string>

#include "cli/command.h"
#include "infer/speed/benchmark.h"

namespace shardlm {

// Collective. A JSON list with an entry for each result, which also says where the ranks ran.
std::string describe_results(const Rank& rank, std::span<const BenchmarkResult> results);

enum class ReportStyle { table, json, csv };

// `jobs` holds describe_results() of each job.
std::string format_report(const std::string& model, WeightFormat format,
                          const BenchmarkSettings& settings, std::span<const std::string> jobs,
                          ReportStyle style);

}  // namespace shardlm
