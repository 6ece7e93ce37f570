// A reply as a client has it once the parser's pieces have been joined.
#pragma once

#include <array>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "text/reply/reply_parser.h"
#include "text/utf8.h"

namespace shardlm {

struct ParsedReply {
  std::string reasoning;
  std::string content;
  // Names and arguments.
  std::vector<std::pair<std::string, std::string>> calls;

  bool operator==(const ParsedReply&) const = default;

  void add(const std::vector<ReplyPiece>& pieces) {
    for (const auto& [kind, text] : pieces) {
      require_utf8(text, "a piece");
      if (kind == ReplyPiece::Kind::reasoning) reasoning += text;
      if (kind == ReplyPiece::Kind::content) content += text;
      if (kind == ReplyPiece::Kind::call) calls.emplace_back(text, "");
      if (kind == ReplyPiece::Kind::arguments) calls.at(calls.size() - 1).second += text;
    }
  }
};

inline std::ostream& operator<<(std::ostream& out, const ParsedReply& reply) {
  out << "reasoning [" << reply.reasoning << "] content [" << reply.content << "]";
  for (const auto& [name, arguments] : reply.calls)
    out << " " << name << "(" << arguments << ")";
  return out;
}

inline ParsedReply parse_parts(const ReplyForm& form, const std::vector<std::string>& parts) {
  ReplyParser parser(form);
  ParsedReply reply;
  for (const std::string& part : parts)
    reply.add(parser.push(part));
  reply.add(parser.finish());
  return reply;
}

inline ParsedReply parse_reply(const ReplyForm& form, const std::string& text) {
  return parse_parts(form, {text});
}

constexpr std::array call_syntaxes{
    CallSyntax::tagged_json, CallSyntax::tagged_xml,  CallSyntax::bare_json, CallSyntax::json_list,
    CallSyntax::named_json,  CallSyntax::marked_list, CallSyntax::python};

}  // namespace shardlm
