// Runs `bench` on a job's ranks, and gives the results as JSON, a table or CSV.
#pragma once

#include <span>
#include <string>

#include "infer/speed/benchmark.h"
#include "runtime/model.h"

namespace shardlm {

// Collective. A JSON list with an entry for each batch size, which also says where the ranks ran.
std::string run_benchmarks(const Rank& rank, const OpenedModel& model,
                           const BenchmarkSettings& settings);

enum class ReportStyle { table, json, csv };

// `jobs` holds run_benchmarks() of each job.
std::string format_report(const OpenedModel& model, const BenchmarkSettings& settings,
                          std::span<const std::string> jobs, ReportStyle style);

}  // namespace shardlm
