// Runs and fine-tunes Hugging Face language models on the ranks of the caller's MPI program.
// Include this header, not its parts.
//
// The library never prints, exits, handles signals or initializes MPI, and binds threads only if
// asked to. Every rank of the communicator makes a "collective" call, in the same order and from
// one thread at a time.
// Later releases add members only at the end of a struct, with defaults that change nothing.
#pragma once

#include <shardlm/error.h>
#include <shardlm/generate.h>
#include <shardlm/ranks.h>
#include <shardlm/train.h>

namespace shardlm {
using namespace v1;
}  // namespace shardlm
