// The chat service on its own: no HTTP, no threads, and no protocol's JSON.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "device/cpu/cpu_device.h"
#include "infer/generator.h"
#include "infer/speed/benchmark.h"
#include "model/families/family.h"
#include "serve/chat/service.h"
#include "support/temp_dir.h"
#include "unit/text/small_tokenizers.h"

namespace shardlm::chat {
namespace {

using Kind = ReplyPiece::Kind;
using testing::ElementsAre;

constexpr int64_t small_context = 400;

// A model of random weights, with a byte for a token.
class ChatService : public testing::Test {
 protected:
  static const std::filesystem::path& write_model(const TempDir& folder) {
    folder.write("config.json",
                 R"({"model_type": "llama", "vocab_size": 261, "max_position_embeddings": 400,
                     "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 1,
                     "num_attention_heads": 3, "num_key_value_heads": 1, "eos_token_id": 260})");
    folder.write("tokenizer.json", byte_level_json());
    folder.write("chat_template.jinja",
                 "{% for m in messages %}{{ m.role }}:{{ m.content }}<s>{% endfor %}"
                 "{% if add_generation_prompt %}assistant:<think>{% endif %}");
    return folder.path();
  }

  struct Gathered {
    std::map<Kind, std::string> texts;
    std::vector<PlacedToken> logprobs;
    std::optional<Finish> finish;
  };

  // By choice.
  std::map<size_t, Gathered> run(const Request& request) {
    std::map<size_t, Gathered> choices;
    const auto gather = [&](const Delta& delta) {
      Gathered& choice = choices[delta.choice];
      EXPECT_FALSE(choice.finish);
      for (const Event& event : delta.events)
        choice.texts[event.kind] += event.text;
      choice.logprobs.insert(choice.logprobs.end(), delta.logprobs.begin(), delta.logprobs.end());
      choice.finish = delta.finish;
    };
    Job job = service.prepare(request);
    if (job.form->needs_grammar()) service.compile_grammar(job);
    Reply& reply = *job.reply;
    Listener listener{.on_read = std::bind_front(&Reply::add_cached, &reply),
                      .on_prompt = std::bind_front(&Reply::add_prompt, &reply)};
    listener.on_token = [&](size_t choice, const ScoredToken& token, std::string_view text) {
      gather(reply.add_token(choice, token, text));
    };
    listener.on_finish = [&](size_t choice, const Completion& completion) {
      gather(reply.finish(choice, completion));
    };
    generator.generate(job.requests, listener);
    usage = reply.usage();
    return choices;
  }

  TempDir model;
  TextFiles files = find_text_files(write_model(model));
  Tokenizer tokenizer = files.open_tokenizer();
  std::unique_ptr<Device> device = open_cpu_device({});
  std::unique_ptr<Communicator> communicator = single_communicator();
  TpDecoder decoder{*device,
                    *communicator,
                    read_model_spec(model.path()),
                    *random_parameters(DType::f32),
                    {.kv = {.most_pages = 20}}};
  Generator generator{decoder, tokenizer};
  Service service{files, tokenizer, bos_id + 1, small_context};
  Json messages = Json::parse(R"([{"role": "user", "content": "hi"}])");
  Usage usage;
};

TEST_F(ChatService, GivesAThoughtApartFromTheTextOnlyIfAsked) {
  ReplyOptions options{.logit_bias = {{'x', 100}}};
  options.max_tokens = 3;
  Conversation conversation{.inputs = {.messages = &messages}};
  EXPECT_THAT(run({conversation, options})[0].texts,
              ElementsAre(std::pair(Kind::reasoning, "xxx")));
  conversation.splits_reply = false;
  const Gathered whole = run({conversation, options})[0];
  EXPECT_THAT(whole.texts, ElementsAre(std::pair(Kind::content, "xxx")));
  EXPECT_EQ(whole.finish, Finish::length);
}

TEST_F(ChatService, CountsEachPromptOnceAndEchoesItWithItsScores) {
  ReplyOptions options{.choices = 2, .logit_bias = {{'x', 100}}, .top_logprobs = 2};
  options.max_tokens = 1;
  auto choices = run(
      {RawPrompts{
           .prompts = {"bc", std::vector<int32_t>{'d'}}, .add_special_tokens = false, .echo = true},
       options});
  ASSERT_EQ(choices.size(), 4);
  EXPECT_EQ(choices[1].texts[Kind::content], "bcx");
  EXPECT_EQ(choices[2].texts[Kind::content], "dx");
  EXPECT_THAT(choices[0].logprobs, ElementsAre(testing::FieldsAre(testing::_, 0, false),
                                               testing::FieldsAre(testing::_, 1, true),
                                               testing::FieldsAre(testing::_, 2, true)));
  EXPECT_THAT(usage, testing::FieldsAre(3, 0, 4, 12));
}

TEST_F(ChatService, HoldsAReplyToItsSchema) {
  Gathered reply = run({RawPrompts{.prompts = {"b"}}, {.schema = R"({"const": "yes"})"}})[0];
  EXPECT_EQ(Json::parse(reply.texts[Kind::content]), "yes");
  EXPECT_EQ(reply.finish, Finish::stop);
}

TEST_F(ChatService, RefusesWithAKindAndTheFieldAtFault) {
  messages[0]["content"] = std::string(small_context, 'b');
  EXPECT_THAT([&] { run({Conversation{.inputs = {.messages = &messages}}}); },
              testing::Throws<Error>(
                  testing::AllOf(testing::Property(&Error::kind, ErrorKind::context_too_short),
                                 testing::Property(&Error::field, "messages"))));
}

TEST(ChatReply, GivesACallItsNameAnIdAndArgumentsWithoutRepeatsInASet) {
  const ReplyForm form{
      .tools = {{"f", R"({"properties": {"a": {"type": "array", "uniqueItems": true}}})"}}};
  Reply reply(load_tokenizer(byte_level_json()));
  reply.add_choice({.prompt = {1}},
                   {.form = std::make_shared<ReplyForm>(form), .is_message = true});
  const Delta call =
      reply.add_token(0, {}, R"(<tool_call>{"name": "f", "arguments": {"a": [1, 1]}}</tool_call>)");
  ASSERT_EQ(call.events.size(), 1);
  EXPECT_EQ(call.events[0].text, "f");
  EXPECT_THAT(call.events[0].call_id, testing::StartsWith("call_"));

  const Delta last = reply.finish(0, {.finish_reason = FinishReason::stop});
  ASSERT_EQ(last.events.size(), 1);
  EXPECT_EQ(Json::parse(last.events[0].text), Json::parse(R"({"a": [1]})"));
  EXPECT_EQ(last.finish, Finish::tool_calls);
  EXPECT_TRUE(reply.is_finished());
}

}  // namespace
}  // namespace shardlm::chat
