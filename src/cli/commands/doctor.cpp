// shardlm doctor: shows a job's ranks and links as they are, and says what to change.
#include "cli/commands.h"
#include "launch/output.h"
#include "measure/doctor/report.h"

namespace shardlm {
namespace {

class DoctorCommand final : public JobCommand {
 public:
  Usage usage() const override {
    return {"doctor", "Check the ranks and their links, and say what to change",
            "shardlm doctor --hosts a,b,c"};
  }

  void add_flags(Flags& flags) override {
    Flags shared;
    job.add_to(shared);
    flags.adopt(shared, {"--split"});
    add_json_flag(flags, json_);
  }

  void run(Launcher& launcher) override { launcher.run_job(*this, ""); }

  std::string run_rank(const Rank& rank) override {
    const Survey survey = survey_job(rank);
    if (rank.is_first()) print_output(json_ ? survey_as_json(survey) : survey_as_text(survey));
    return "";
  }

 private:
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> doctor_command() {
  return std::make_unique<DoctorCommand>();
}

}  // namespace shardlm
