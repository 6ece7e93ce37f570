#include "text/chat/prefill.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/data/messages.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "text/chat/chat_template.h"

namespace shardlm {
namespace {

// Where the reply stands before `content`, which may hold a thought's markers itself.
Reasoning reasoning_before(std::string_view content, std::string_view prompt,
                           const ThoughtMarkers& markers) {
  if (content.starts_with(markers.begin)) return Reasoning::possible;
  // So writes a model whose prompts open its thoughts.
  if (content.find(markers.end) != std::string_view::npos) return Reasoning::open;
  if (prompt.ends_with(content)) prompt.remove_suffix(content.size());
  const Reasoning before = reasoning_after(prompt, markers);
  return before == Reasoning::possible && !content.empty() ? Reasoning::none : before;
}

}  // namespace

void check_prefill(const Json& messages, Continued part) {
  const Json& last = messages.back();
  if (last["role"] != "assistant" || last.contains("tool_calls")) {
    throw InputError("messages must end with an assistant's message without calls, to continue it");
  }
  if (part == Continued::thought && find_string(last, "reasoning_content") == nullptr) {
    throw InputError("messages[{}] has no reasoning_content to continue", messages.size() - 1);
  }
}

void mark_prefill_end(Json& messages, Continued part) {
  const auto mark = [&](std::string_view field) {
    if (find_string(messages.back(), field) == nullptr) return;
    // The space shows whether the template trims.
    messages.back()[field].get_ref<std::string&>().append(template_tracer).push_back(' ');
  };
  if (part == Continued::content) return mark("content");
  for (const std::string_view field : reasoning_fields)
    mark(field);
}

std::string cut_at_prefill_end(std::string rendered) {
  const size_t end = rendered.rfind(template_tracer);
  if (end == std::string::npos) {
    throw InputError(
        "messages cannot be continued, as the chat template leaves out that part of the last one");
  }
  const bool keeps_spaces = rendered[end + template_tracer.size()] == ' ';
  rendered.resize(end);
  if (!keeps_spaces) rendered.resize(trim_end(rendered).size());
  return rendered;
}

void resume_form(ReplyForm& form, const Json& messages, Continued part, std::string_view prompt,
                 bool thinks) {
  if (part == Continued::thought) {
    form.reasoning = thinks ? Reasoning::open : Reasoning::none;
    // No marker counts in that field, so its text does not matter.
    form.prefill = "";
    return;
  }
  std::string_view content = trim_start(messages.back()["content"].get_ref<const std::string&>());
  if (prompt == trim_end(prompt)) content = trim_end(content);
  form.prefill = content;
  if (thinks && !form.is_harmony())
    form.reasoning = reasoning_before(content, prompt, form.thought);
}

}  // namespace shardlm
