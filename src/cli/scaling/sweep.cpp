#include "cli/scaling/sweep.h"

#include <malloc.h>

#include <fmt/format.h>
#include <algorithm>
#include <fstream>
#include <ranges>
#include <utility>

#include "cli/advice.h"
#include "cli/scaling/figures.h"
#include "cli/scaling/study_folder.h"
#include "comm/exchange.h"
#include "launch/failure.h"
#include "launch/output.h"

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

// What a sweep and its jobs tell each other: a number on the first line, and then cells.
struct SweepMessage {
  int number = 0;
  ScalingResults results;

  static SweepMessage parse(const std::string& text) {
    return {std::stoi(text), load_results(text.substr(text.find('\n')), "a job's cells")};
  }
  std::string text() const { return fmt::format("{}\n{}", number, store_results(results)); }
};

// Stores cells as they come. A study that is to be replaced stays until one of them is measured.
struct Recorder {
  fs::path folder;
  ScalingResults own;
  bool must_replace = false;

  void add(std::vector<Cell> cells) {
    merge_results(own, with_cells(own, std::move(cells)), "a job's cells");
    if (must_replace && !own.has_measurements()) return;
    update_study(folder, own, std::exchange(must_replace, false));
  }
};

bool is_measured(const ScalingResults& results, const Cell& cell) {
  const Cell* found = results.find(cell);
  return found != nullptr && found->measured;
}

// Has `launch` run a job that measures the cells, and returns its exit code.
template <class Launch>
int run_cells(Recorder& recorder, const std::vector<Cell>& cells, const Launch& launch) {
  const SweepMessage order{recorder.must_replace ? 1 : 0, with_cells(recorder.own, cells)};
  const SweepMessage reply = SweepMessage::parse(launch(order.text()));
  if (reply.results.has_measurements()) recorder.must_replace = false;
  recorder.add(reply.results.cells);
  return reply.number;
}

int run_fresh(Recorder& recorder, JobCommand& command, Launcher& launcher, Cell cell) {
  try {
    return run_cells(recorder, {cell}, [&](const std::string& note) {
      return launcher.run_fresh_job(command, note, cell.ranks);
    });
  } catch (...) {
    const Failure failure = current_failure();
    const bool is_for_a_signal = failure.exit_code() > exit_code_of_signal(0);
    if (is_for_a_signal) throw;
    cell.error = with_usable_advice(failure.what(), "scaling");
    recorder.add({cell});
    print_log(describe_cell(cell));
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
  Recorder recorder{request.folder, plan, request.overwrite && holds_a_report(request.folder)};
  const ScalingResults earlier = recorder.must_replace ? plan : update_study(request.folder, plan);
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
    exit_code = run_cells(recorder, cells,
                          [&](const std::string& note) { return launcher.run_job(command, note); });
  } else {
    for (const Cell& cell : cells) {
      exit_code = run_fresh(recorder, command, launcher, cell);
    }
  }
  if (kept == 0 && !recorder.own.has_measurements()) {
    throw Failure(std::max(exit_code, exit_failure), "every run failed");
  }
}

// The note has the cells, and 1 if they replace the study. The result has what became of them, and
// the exit code of the last that failed, or 0.
std::string measure_cells(const TimedJob& timed, const fs::path& folder, const Rank& rank) {
  const bool is_first = rank.communicator.rank() == 0;
  std::string note = rank.note;
  broadcast_sequence(rank.communicator, note, 0);
  const auto [must_replace, plan] = SweepMessage::parse(note);
  Recorder recorder{folder, with_cells(plan, {}), must_replace == 1};
  int exit_code = 0;
  // Under an outside launcher, a run that the kernel kills for its memory ends the job. So the
  // strategies that need least go first.
  for (Cell cell : std::views::reverse(plan.cells)) {
    if (cell.key() != plan.cells.back().key()) forget_peak_memory();
    // This stays if the job is killed.
    cell.error = "the job ended before this run did";
    if (is_first) recorder.add({cell});
    try {
      cell.measured = timed.measure(cell.strategy, rank);
    } catch (...) {
      const Failure failure = agreed_failure(rank.communicator);
      cell.error = with_usable_advice(failure.what(), "scaling");
      exit_code = failure.exit_code();
    }
    if (!is_first) continue;
    recorder.add({cell});
    print_log(describe_cell(cell));
  }
  return SweepMessage{exit_code, recorder.own}.text();
}

}  // namespace shardlm
