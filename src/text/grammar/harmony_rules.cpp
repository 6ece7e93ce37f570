#include "text/grammar/harmony_rules.h"

#include <fmt/format.h>

#include <vector>

namespace shardlm {

std::string write_harmony_rules(LarkRules& rules, const ReplyForm& form,
                                std::span<const std::string> arguments,
                                const std::string& content) {
  // A whole header is one lexeme, as the lexer never backs up.
  const auto header = [&](const std::string& parts) {
    return rules.add_lazy(parts + R"( "<|message|>")");
  };
  const std::string channel = rules.add_terminal(R"("<|channel|>" ("commentary" | "analysis"))");
  const std::string type =
      rules.add_terminal(R"((" "? "<|constrain|>" " "? | " ") /[A-Za-z_]{1,32}/)");

  std::vector<std::string> answers;
  for (size_t index = 0; index < arguments.size(); ++index) {
    // The template names the tool before the channel, and the model mostly after it.
    const std::string tool =
        lark_literal(fmt::format(" {}{}", harmony_recipient, form.tools[index].name));
    const std::string head = header(fmt::format(
        R"(({0} {1} | {1} {0}) (" "? "<|constrain|>json" | " json" | " code")?)", tool, channel));
    answers.push_back(fmt::format("{} WS? {}", head, arguments[index]));
  }
  const std::string thought = header(R"("<|channel|>analysis")");
  const std::string answer = header(fmt::format(R"("<|channel|>final" {}?)", type));
  const std::string to_next =
      rules.add_lazy("TEXT " + lark_literal(harmony_boundary)) + R"( "assistant")";
  if (!form.is_free_text()) {
    if (!content.empty()) answers.push_back(fmt::format("{} WS? {}", answer, content));
    return fmt::format("({} {})? {}", thought, to_next, lark_choice(answers));
  }

  const std::string message = rules.new_name();
  answers.push_back(fmt::format("({} | {} | {}) (SOME_TEXT? | {} {})", thought, answer,
                                header(R"("<|channel|>commentary")"), to_next, message));
  rules.define(message, lark_choice(answers));
  return message;
}

}  // namespace shardlm
