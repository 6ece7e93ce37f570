// Where the runtime's notes and the progress of downloads go: to standard error.
#pragma once

#include "runtime/console.h"

namespace shardlm {

Console console();

}  // namespace shardlm
