// The subcommands. Each is defined in the file of its name in commands/.
#pragma once

#include <memory>

#include "cli/command.h"

namespace shardlm {

std::unique_ptr<Command> generate_command();
std::unique_ptr<Command> chat_command();
std::unique_ptr<Command> serve_command();
std::unique_ptr<Command> merge_command();
std::unique_ptr<Command> export_command();
std::unique_ptr<Command> download_command();
std::unique_ptr<Command> models_command();
std::unique_ptr<Command> plan_command();
std::unique_ptr<Command> doctor_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> perplexity_command();
std::unique_ptr<Command> train_command();
std::unique_ptr<Command> scaling_command();

// In the order of --help.
Commands all_commands();

}  // namespace shardlm
