// Errors and other JSON responses, in OpenAI's shape.
#pragma once

#include <exception>
#include <string>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "serve/http/message.h"

namespace shardlm::openai {

struct Fault {
  int status = 400;
  // The field at fault, and OpenAI's word for the kind of fault. Either may be empty.
  std::string param;
  std::string code;
};

class RequestError : public InputError {
 public:
  RequestError(const std::string& message, Fault fault)
      : InputError(message), fault_(std::move(fault)) {}

  const Fault& fault() const { return fault_; }

 private:
  Fault fault_;
};

// On one line. Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& value);

http::Response json_response(const Json& body);

http::Response error_response(const std::string& message, const Fault& fault);
// A 4xx for an InputError, 503 if the engine is unavailable, and otherwise 500.
http::Response error_response(const std::exception& error);

}  // namespace shardlm::openai
