// Brings messages as clients send them into the shapes that chat templates take.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "text/reply/reply_form.h"

namespace shardlm {

constexpr size_t max_messages = 16384;

// Checks them, and gives each a known role, one string as its content and no null field. A call's
// arguments become an object. Throws InputError with the place of a fault.
nlohmann::ordered_json normalize_messages(const nlohmann::ordered_json& messages);

// The rest take normalized messages.

enum class SystemMessages { anywhere, first_only, nowhere };

// Joins those at the start, and makes the others part of the user's turn. They stay in their place,
// so that the prompt's start remains the same from turn to turn.
nlohmann::ordered_json place_system_messages(nlohmann::ordered_json messages,
                                             SystemMessages allowed);

// For a template that refuses a user's message right after a call's result, as Mistral's do. Agents
// put their reminders there, and send them again with every turn.
nlohmann::ordered_json join_questions_to_results(nlohmann::ordered_json messages);

// Writes the tools, earlier calls and their results into the messages' text, with calls as JSON in
// <tool_call> tags. `tools` is a list, or null.
nlohmann::ordered_json spell_out_tools(nlohmann::ordered_json messages,
                                       const nlohmann::ordered_json* tools);

// Writes only the earlier calls into the text, as tagged JSON or as a marked list.
void spell_out_calls(nlohmann::ordered_json& messages, CallSyntax syntax,
                     std::string_view list_end = {});

// As the text of a list, in its field "tools".
void put_tools_in_system_message(nlohmann::ordered_json& messages,
                                 const nlohmann::ordered_json& tools);

// Replaces the ids of calls by nine digits, the only length that Mistral's templates take.
void shorten_call_ids(nlohmann::ordered_json& messages);

}  // namespace shardlm
