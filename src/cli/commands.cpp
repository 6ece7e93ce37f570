#include "cli/commands.h"

namespace shardlm {

Commands all_commands() {
  Commands commands;
  commands.push_back(generate_command());
  commands.push_back(chat_command());
  commands.push_back(serve_command());
  commands.push_back(train_command());
  commands.push_back(merge_command());
  commands.push_back(export_command());
  commands.push_back(scaling_command());
  commands.push_back(download_command());
  commands.push_back(models_command());
  commands.push_back(plan_command());
  commands.push_back(doctor_command());
  commands.push_back(bench_command());
  commands.push_back(perplexity_command());
  return commands;
}

}  // namespace shardlm
