// Marks the few symbols that the shared library exports.
#pragma once

#define SHARDLM_API [[gnu::visibility("default")]]
