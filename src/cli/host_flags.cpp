#include "cli/host_flags.h"

namespace shardlm {

void HostFlags::add_to(Flags& flags) {
  flags.add({"--hosts", "A,B,...", "Start the ranks on these hosts"},
            [this](const std::string& text) {
              const std::vector<std::string_view> items = split_at_commas(text);
              names.assign(items.begin(), items.end());
            });
}

}  // namespace shardlm
