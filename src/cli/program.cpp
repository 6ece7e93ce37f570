#include "cli/program.h"

#include <fmt/format.h>

#include "base/error.h"
#include "cli/advice.h"
#include "cli/command_line.h"
#include "cli/console.h"
#include "comm/exchange.h"
#include "launch/launch.h"
#include "launch/output.h"
#include "launch/recovery/rank_link.h"
#include "measure/profile_report.h"
#include "serve/server.h"

namespace shardlm {
namespace {

// Collective. Without its oldest processor, a job would otherwise go on in another arithmetic.
OpenedRank reopen_rank(Communicator& communicator, JobFlags job, const RankLink& link) {
  const std::string key = "arithmetic";
  const JobHistory& history = link.history();
  if (const auto earlier = link.recall(key)) {
    job.arithmetic = static_cast<Arithmetic>(std::stoi(*earlier));
  }
  OpenedRank opened =
      open_rank(communicator, job.cut.narrowed(history.places, history.full_ranks), job, console());
  if (opened.rank.is_first())
    link.remember(key, std::to_string(static_cast<int>(opened.arithmetic)));
  opened.rank.is_stopgap = std::ssize(history.places) < history.full_ranks;
  return opened;
}

// Collective. Returns what the subcommand returned on this rank.
std::string run_as_rank(JobCommand& command, Communicator& communicator, const std::string& note) {
  const JobFlags& job = command.job;
  OpenedRank opened = command.link != nullptr ? reopen_rank(communicator, job, *command.link)
                                              : open_rank(communicator, job.cut, job, console());
  opened.rank.note = note;
  std::string result;
  const auto work = [&](const Rank& rank) { result = command.run_rank(rank); };
  if (job.profile) {
    run_profiled(opened.rank, *job.profile, work);
  } else {
    work(opened.rank);
  }
  // Ending MPI has no deadline, so meet first.
  meet(communicator);
  return result;
}

class OwnLauncher final : public Launcher {
 public:
  explicit OwnLauncher(const std::vector<std::string>& arguments) : arguments_(arguments) {}

  std::string run_job(JobCommand& command, const std::string& note, const Leader& lead) override {
    if (command.job.cut.follows_nodes && command.job.device != DeviceKind::cpu) {
      throw InputError("--ranks auto is for CPUs; give the number of GPUs");
    }
    const HostFlags& hosts = command.job.hosts;
    if (command.job.cut.follows_nodes && !hosts.listed.empty()) {
      throw InputError("--ranks auto is for one host. Give each a count, as in --hosts a:2,b:1");
    }
    const int ranks = hosts.rank_count(command.job.cut.rank_count());
    if (const std::optional<int> least = command.job.min_ranks) {
      if (*least > ranks) {
        throw InputError("--min-ranks {} is more than the job's {}. Lower it, or add --ranks",
                         *least, counted(ranks, "rank"));
      }
      // Later jobs make do with fewer stages, but the first must have those that were asked for.
      command.job.cut.shares(ranks);
      return supervise_with_recovery(request_for(command, note, ranks), *least, lead);
    }
    if (ranks == 1 && hosts.listed.empty())
      return run_as_rank(command, *single_communicator(), note);
    return run_fresh_job(command, note, ranks);
  }

  std::string run_fresh_job(JobCommand& command, const std::string& note, int ranks) override {
    return supervise_job(request_for(command, note, ranks));
  }

  bool is_first_process() const override { return true; }
  std::optional<int> outside_ranks() const override { return std::nullopt; }

 private:
  JobRequest request_for(const JobCommand& command, const std::string& note, int ranks) const {
    return {ranks, arguments_, note, command.job.hosts, command.saves_on_sigterm()};
  }

  const std::vector<std::string>& arguments_;
};

class OutsideLauncher final : public Launcher {
 public:
  explicit OutsideLauncher(Communicator& world) : world_(world) {}

  std::string run_job(JobCommand& command, const std::string& note,
                      const Leader& /*lead*/) override {
    CutFlags& cut = command.job.cut;
    if (cut.ranks.value_or(world_.size()) != world_.size() && is_first_process()) {
      print_log(fmt::format("note: --ranks is ignored, as mpiexec or srun started {} ranks\n",
                            world_.size()));
    }
    cut.ranks.reset();
    if (const int asked = cut.rank_count().value_or(world_.size()); asked != world_.size()) {
      throw InputError("--split asks for {} ranks, but mpiexec or srun started {}. Make them agree",
                       asked, world_.size());
    }
    if (cut.stages > world_.size()) {
      throw InputError("--stages {} needs a rank for each stage, but mpiexec or srun started {}",
                       cut.stages, world_.size());
    }
    if (!command.job.hosts.listed.empty() && is_first_process()) {
      print_log("note: --hosts is ignored, as mpiexec or srun started the ranks\n");
    }
    if (command.job.min_ranks && is_first_process()) {
      print_log("note: --min-ranks is ignored, as mpiexec or srun started the ranks\n");
    }
    // Another host may still be downloading the model.
    wait_for_hosts(world_);
    std::string result = run_as_rank(command, world_, note);
    broadcast_sequence(world_, result, 0);
    return result;
  }

  std::string run_fresh_job(JobCommand& /*command*/, const std::string& /*note*/,
                            int /*ranks*/) override {
    throw InputError(
        "trying several rank counts needs shardlm to start the ranks itself. Run it without "
        "mpiexec or srun");
  }

  bool is_first_process() const override { return world_.rank() == 0; }
  std::optional<int> outside_ranks() const override { return world_.size(); }

 private:
  Communicator& world_;
};

}  // namespace

int run_program(const Commands& commands, const std::vector<std::string>& arguments) {
  Command* command = nullptr;
  Program program{.fail_requests = fail_open_requests};
  // These suit one host, or name files, which are compared by their contents.
  program.per_rank_flags = {"--threads", "--interface", "--model",
                            "--adapter", "--data",      "--eval-data"};
  program.parse = [&](const std::vector<std::string>& words) -> std::optional<HostSettings> {
    command = parse_command_line(commands, words);
    if (command == nullptr) return std::nullopt;
    const auto* with_ranks = dynamic_cast<JobCommand*>(command);
    return with_ranks != nullptr ? with_ranks->job.hosts : HostFlags{};
  };
  program.run_command = [&](Communicator* world) {
    if (world != nullptr) {
      OutsideLauncher launcher(*world);
      command->run(launcher);
    } else {
      OwnLauncher launcher(arguments);
      command->run(launcher);
    }
  };
  program.run_rank = [&](Communicator& world, const std::string& note, RankLink* link) {
    auto& with_ranks = dynamic_cast<JobCommand&>(*command);
    with_ranks.link = link;
    return run_as_rank(with_ranks, world, note);
  };
  program.reword = [&](const Failure& failure) {
    return Failure(failure.exit_code(),
                   with_usable_advice(failure.what(), arguments.empty() ? "" : arguments.front()));
  };
  return run_process(program, arguments);
}

}  // namespace shardlm
