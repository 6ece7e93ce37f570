// Code that several subcommands share words its errors for all of them, and may advise a flag that
// one of them lacks.
#pragma once

#include <string>
#include <string_view>

namespace shardlm {

// Leaves out each sentence, or clause after a semicolon, that names a flag which only other
// subcommands have. The first always stays, as it is the cause. So does what is in quotes, such as
// a value, or in backticks, such as another command's line.
std::string with_usable_advice(std::string_view message, std::string_view subcommand);

}  // namespace shardlm
