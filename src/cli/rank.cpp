#include "cli/rank.h"

#include "cli/console.h"
#include "measure/profile_report.h"

namespace shardlm {

std::string run_as_rank(JobCommand& command, Communicator& communicator, const std::string& note) {
  const JobFlags& job = command.job;
  OpenedRank opened = open_rank(communicator, job.cut, job, console());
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

}  // namespace shardlm
