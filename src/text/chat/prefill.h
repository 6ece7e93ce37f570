// A prompt that ends inside the last message, for the model to go on with: transformers'
// continue_final_message.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "text/reply/reply_form.h"

namespace shardlm {

// The part of the last message that the reply continues.
enum class Continued : uint8_t { nothing, content, thought };

// The rest take normalized messages. This one throws InputError unless the last has such a part.
void check_prefill(const nlohmann::ordered_json& messages, Continued part);

// A template closes every message. So the part gets a mark at its end before they are rendered,
// and the text is cut there. That throws InputError if the template has left the mark out.
void mark_prefill_end(nlohmann::ordered_json& messages, Continued part);
std::string cut_at_prefill_end(std::string rendered);

// Moves a form on to where the prompt leaves the reply. `thinks` is whether the model ever does.
void resume_form(ReplyForm& form, const nlohmann::ordered_json& messages, Continued part,
                 std::string_view prompt, bool thinks);

}  // namespace shardlm
