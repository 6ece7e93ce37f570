#include "cli/scaling/sweep.h"

#include <malloc.h>

#include <fmt/format.h>
#include <algorithm>
#include <fstream>
#include <ranges>

#include "cli/failure.h"
#include "cli/output.h"
#include "cli/scaling/figures.h"
#include "cli/scaling/study_folder.h"
#include "comm/exchange.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

ScalingResults with_cells(ScalingResults results, std::vector<Cell> cells) {
  results.cells = std::move(cells);
  return results;
}

// For cells that share their processes, so that one's memory is not counted as the next one's.
void forget_peak_memory() {
  malloc_trim(0);
  if (std::ofstream("/proc/self/clear_refs") << "5" << std::flush) return;
  print_log("note: this system keeps a process's peak memory, so give each job one strategy\n");
}

// The exception being handled, if every rank has it and so all can go on to the next cell.
Failure agreed_failure(const Communicator& communicator) {
  try {
    throw;
  } catch (const AgreedInputError&) {
    return current_failure();
  } catch (const AgreedFailure&) {
    return current_failure();
  } catch (...) {
    if (communicator.size() > 1) throw;
    return current_failure();
  }
}

void record(const fs::path& folder, const ScalingResults& plan, const Cell& cell) {
  update_study(folder, with_cells(plan, {cell}));
  print_log(describe_cell(cell));
}

bool is_measured(const ScalingResults& results, const Cell& cell) {
  const Cell* found = results.find(cell);
  return found != nullptr && found->measured;
}

// Returns the job's exit code.
int run_fresh(const Sweep& request, JobCommand& command, Launcher& launcher,
              const ScalingResults& plan, Cell cell) {
  try {
    return std::stoi(
        launcher.run_fresh_job(command, store_results(with_cells(plan, {cell})), cell.ranks));
  } catch (...) {
    const Failure failure = current_failure();
    const bool is_for_a_signal = failure.exit_code() > exit_code_of_signal(0);
    if (is_for_a_signal) throw;
    cell.error = failure.what();
    record(request.folder, plan, cell);
    return failure.exit_code();
  }
}

}  // namespace

void sweep(const Sweep& request, JobCommand& command, Launcher& launcher) {
  if (!launcher.is_first_process()) {
    launcher.run_job(command, "");
    return;
  }
  const ScalingResults plan = request.timed.describe(command.job);
  const ScalingResults earlier = update_study(request.folder, plan, request.overwrite);
  std::vector<Cell> cells;
  for (const int ranks : request.rank_counts) {
    for (const StrategyKind strategy : request.strategies) {
      cells.push_back({strategy, ranks});
    }
  }
  const size_t kept =
      std::erase_if(cells, [&](const Cell& cell) { return is_measured(earlier, cell); });
  if (kept > 0) {
    print_log(
        fmt::format("note: keeping {} of these runs from before; --overwrite starts anew\n", kept));
  }

  int exit_code = 0;
  if (launcher.outside_ranks()) {
    exit_code = std::stoi(launcher.run_job(command, store_results(with_cells(plan, cells))));
  } else {
    for (const Cell& cell : cells) {
      exit_code = run_fresh(request, command, launcher, plan, cell);
    }
  }
  const ScalingResults results = read_study(request.folder);
  if (kept == 0 &&
      std::ranges::none_of(cells, [&](const Cell& cell) { return is_measured(results, cell); })) {
    throw Failure(std::max(exit_code, exit_failure), "every run failed");
  }
}

// The note has the cells, and the result is the exit code of the last that failed, or 0.
std::string measure_cells(const TimedJob& timed, const fs::path& folder, const Rank& rank) {
  const bool is_first = rank.communicator.rank() == 0;
  std::string note = rank.note;
  broadcast_sequence(rank.communicator, note, 0);
  const ScalingResults plan = load_results(note, "the plan");
  int exit_code = 0;
  // Under an outside launcher, a run that the kernel kills for its memory ends the job. So the
  // strategies that need least go first.
  for (Cell cell : std::views::reverse(plan.cells)) {
    if (cell.key() != plan.cells.back().key()) forget_peak_memory();
    // This stays if the job is killed.
    cell.error = "the job ended before this run did";
    if (is_first) update_study(folder, with_cells(plan, {cell}));
    try {
      cell.measured = timed.measure(cell.strategy, rank);
    } catch (...) {
      const Failure failure = agreed_failure(rank.communicator);
      cell.error = failure.what();
      exit_code = failure.exit_code();
    }
    if (is_first) record(folder, plan, cell);
  }
  return std::to_string(exit_code);
}

}  // namespace shardlm
