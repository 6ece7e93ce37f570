#include "cli/commands.h"

namespace shardlm {

Commands all_commands() {
  Commands commands;
  return commands;
}

}  // namespace shardlm
