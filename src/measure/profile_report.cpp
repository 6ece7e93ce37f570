#include "measure/profile_report.h"

#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "base/error.h"
#include "comm/exchange.h"
#include "comm/profile.h"
#include "comm/profiled.h"
#include "measure/table.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// Over all ranks. That keeps a trace under 30 MB.
constexpr int64_t most_traced_calls = 250'000;
constexpr std::string_view trace_opening = R"({"otherData":{"program":"shardlm"},"traceEvents":[)";

// An OperationTotal that can travel between processes.
struct NamedTotal {
  std::array<char, 16> phase{};
  std::array<char, 48> name{};
  int64_t calls = 0;
  int64_t duration_ns = 0;
};

struct Gathered {
  // Each has an entry for each rank.
  std::vector<std::vector<NamedTotal>> totals;
  std::vector<std::vector<TimedCall>> calls;
  std::vector<int64_t> calls_left_out;
};

Gathered gather(Communicator& communicator, const Profile& profile) {
  std::vector<NamedTotal> totals;
  for (const auto& [operation, calls, duration_ns] : profile.totals()) {
    NamedTotal total{.calls = operation.name == between_calls ? 0 : calls,
                     .duration_ns = duration_ns};
    const std::string name =
        fmt::format("{}{}{}", operation.part, operation.part.empty() ? "" : ": ", operation.name);
    name.copy(total.name.data(), total.name.size() - 1);
    operation.phase.copy(total.phase.data(), total.phase.size() - 1);
    totals.push_back(total);
  }

  // A host's ranks read one clock. Hosts agree only in that they started their profiles together.
  const std::vector<int64_t> starts_ns = all_gather_values(communicator, profile.start_ns());
  int64_t origin_ns = profile.start_ns();
  for (const int rank : ranks_on_own_host(communicator)) {
    origin_ns = std::min(origin_ns, starts_ns[rank]);
  }
  std::vector<TimedCall> calls = profile.calls();
  for (TimedCall& call : calls) {
    call.start_ns -= origin_ns;
  }
  return {all_gather_sequences(communicator, totals), all_gather_sequences(communicator, calls),
          all_gather_values(communicator, profile.calls_left_out())};
}

struct Line {
  std::string_view name;
  // On the rank that made the most.
  int64_t calls = 0;
  std::vector<int64_t> ns_by_rank;

  int64_t total_ns() const { return std::reduce(ns_by_rank.begin(), ns_by_rank.end()); }
};

// The longest first, and then a line for the whole phase.
std::vector<Line> lines_of(std::string_view phase, const Gathered& profiles) {
  const std::vector<int64_t> zeros(profiles.totals.size());
  std::vector<Line> lines;
  Line whole{"total", 0, zeros};
  for (size_t rank = 0; rank < zeros.size(); ++rank) {
    for (const NamedTotal& total : profiles.totals[rank]) {
      if (total.phase.data() != phase) continue;
      const std::string_view name = total.name.data();
      auto line = std::ranges::find(lines, name, &Line::name);
      if (line == lines.end()) line = lines.insert(line, {name, 0, zeros});
      line->calls = std::max(line->calls, total.calls);
      line->ns_by_rank[rank] += total.duration_ns;
      if (!name.starts_with(overlapped_part)) whole.ns_by_rank[rank] += total.duration_ns;
    }
  }
  std::ranges::stable_sort(lines, std::greater{}, &Line::total_ns);
  lines.push_back(whole);
  return lines;
}

std::string format_phase(std::string_view phase, const Gathered& profiles) {
  Table table{{std::string(phase), "calls", "share"}};
  for (size_t rank = 0; rank < profiles.totals.size(); ++rank) {
    table.front().push_back(fmt::format("rank {} ms", rank));
  }
  const std::vector<Line> lines = lines_of(phase, profiles);
  const auto whole_ns = static_cast<double>(std::max<int64_t>(lines.back().total_ns(), 1));
  for (const Line& line : lines) {
    table.push_back(
        {std::string(line.name), line.calls > 0 ? std::to_string(line.calls) : "",
         fmt::format("{:.1f}%", 100 * static_cast<double>(line.total_ns()) / whole_ns)});
    for (const int64_t duration_ns : line.ns_by_rank) {
      table.back().push_back(fmt::format("{:.2f}", static_cast<double>(duration_ns) / 1e6));
    }
  }
  return '\n' + format_table(table);
}

std::string format_tables(const Gathered& profiles) {
  std::vector<std::string_view> phases;
  std::string text;
  for (const NamedTotal& total : profiles.totals.front()) {
    const std::string_view phase = total.phase.data();
    if (std::ranges::count(phases, phase) != 0) continue;
    phases.push_back(phase);
    text += format_phase(phase, profiles);
  }
  return text;
}

// Chrome's trace event format, in microseconds. The names are our own and need no escaping.
void write_trace(const std::string& path, const Gathered& profiles) {
  std::ofstream file(path, std::ios::binary);
  file << trace_opening;
  for (size_t rank = 0; rank < profiles.calls.size(); ++rank) {
    // Perfetto keeps the ids of 0 for the kernel's idle task.
    const size_t process = (2 * rank) + 1;
    file << (rank == 0 ? "\n" : ",\n");
    file << fmt::format(
        R"({{"ph":"M","pid":{},"name":"process_name","args":{{"name":"rank {}"}}}})", process,
        rank);
    for (const TimedCall& call : profiles.calls[rank]) {
      const NamedTotal& total = profiles.totals[rank][call.operation];
      file << fmt::format(
          ",\n"
          R"({{"ph":"X","pid":{},"tid":{},"cat":"{}","name":"{}","ts":{:.3f},"dur":{:.3f}}})",
          process, process + call.thread, total.phase.data(), total.name.data(),
          static_cast<double>(call.start_ns) / 1e3, static_cast<double>(call.duration_ns) / 1e3);
    }
  }
  file << "\n]}\n";
  file.close();
  if (!file) {
    throw std::runtime_error(
        fmt::format("--profile: cannot write {}: {}", path, std::strerror(errno)));
  }
}

void check_trace_file(const std::string& path) {
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::is_directory(status)) throw InputError("--profile: {} is a folder; name a file", path);
  const fs::path written = fs::exists(status) ? fs::path(path) : fs::path(path).parent_path() / ".";
  if (access(written.c_str(), W_OK) != 0) {
    throw InputError("--profile: cannot write {}: {}", path, std::strerror(errno));
  }
  if (!fs::is_regular_file(status) || fs::is_empty(path)) return;
  std::string opening(trace_opening.size(), '\0');
  std::ifstream(path, std::ios::binary).read(opening.data(), std::ssize(opening));
  if (opening != trace_opening) {
    throw InputError("--profile: {} exists and is not a trace; name another file", path);
  }
}

}  // namespace

void run_profiled(const Rank& rank, const std::string& trace_path,
                  const std::function<void(const Rank&)>& work) {
  Communicator& communicator = rank.communicator;
  agree(communicator, [&] {
    if (communicator.rank() == 0 && !trace_path.empty()) check_trace_file(trace_path);
  });
  Profile profile(trace_path.empty() ? 0 : most_traced_calls / communicator.size());
  const std::unique_ptr<Device> device = profiled(rank.device, profile);
  const std::unique_ptr<Communicator> timed = profiled(communicator, profile);
  work({communicator.size() > 1 ? *timed : communicator, *device, rank.placement, rank.shares,
        rank.stages, rank.may_move_work, rank.console, rank.note, rank.is_stopgap});
  meet(communicator);

  const Gathered profiles = gather(communicator, profile);
  if (communicator.rank() != 0) return;
  rank.console.log(format_tables(profiles));
  if (trace_path.empty()) return;
  write_trace(trace_path, profiles);
  if (std::ranges::max(profiles.calls_left_out) > 0) {
    rank.console.note("the trace holds only each rank's first {} operations",
                      most_traced_calls / communicator.size());
  }
}

}  // namespace shardlm
