// Moves a rank's first thread between its own core and all the rank's. A thread that it starts
// keeps the cores of that moment, and should not compete with it for one.
#pragma once

#include <span>
#include <vector>

#include "cli/placement.h"

namespace shardlm {

// Does nothing for a rank that is unbound.
class OwnCores {
 public:
  explicit OwnCores(const Placement& placement) : cores_(placement.cores) {}

  void use_all() const { use(cores_); }
  void use_first() const { use(std::span(cores_).first(cores_.empty() ? 0 : 1)); }

 private:
  static void use(std::span<const int> cores);

  std::vector<int> cores_;
};

}  // namespace shardlm
