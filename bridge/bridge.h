// A C interface to the Rust crates tokenizers and minijinja. Text is UTF-8 and carries its size.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct BridgeTokenizer;
struct BridgeTemplate;

// Borrowed for the length of a call. `data` may be null if `size` is 0.
struct BridgeText {
  const char* data;
  size_t size;
};

// A call's output if `ok`, else a message. No panic leaves the bridge: it becomes a message too.
struct BridgeResult {
  char* data;
  size_t size;
  bool ok;
};

void bridge_result_free(struct BridgeResult result);

// Reads the text of a tokenizer.json, with its truncation and padding turned off. A const
// tokenizer may be used from several threads. No call starts a thread.
struct BridgeResult bridge_tokenizer_new(struct BridgeText json,
                                         struct BridgeTokenizer** tokenizer);
void bridge_tokenizer_free(struct BridgeTokenizer* tokenizer);

// Outputs a JSON object with tokenizer.json's "normalizer", "pre_tokenizer", "decoder" and
// "added_tokens" (without ids), and "bpe": the model's options, or null for another kind of model.
struct BridgeResult bridge_tokenizer_pipeline(const struct BridgeTokenizer* tokenizer);

// Takes such an object back. Its added tokens are added, or change those with the same content.
struct BridgeResult bridge_tokenizer_set_pipeline(struct BridgeTokenizer* tokenizer,
                                                  struct BridgeText json,
                                                  bool split_special_tokens);

// Outputs the ids, as uint32_t in the host's byte order.
struct BridgeResult bridge_tokenizer_encode(const struct BridgeTokenizer* tokenizer,
                                            struct BridgeText text, bool add_special_tokens);

// Outputs three such numbers for each token: its id, and the offsets in the text at which its bytes
// begin and end.
struct BridgeResult bridge_tokenizer_locate(const struct BridgeTokenizer* tokenizer,
                                            struct BridgeText text, bool add_special_tokens);

// Outputs the text, without unknown ids.
struct BridgeResult bridge_tokenizer_decode(const struct BridgeTokenizer* tokenizer,
                                            const uint32_t* ids, size_t count,
                                            bool skip_special_tokens);

// Outputs a token as the vocabulary spells it, or nothing for one that decoding leaves out.
struct BridgeResult bridge_tokenizer_spelling(const struct BridgeTokenizer* tokenizer, uint32_t id);

// These two are about the model's vocabulary, without the added tokens.
bool bridge_vocabulary_contains(const struct BridgeTokenizer* tokenizer, struct BridgeText token);
size_t bridge_vocabulary_longest_bytes(const struct BridgeTokenizer* tokenizer);

// Compiles a template in the dialect of Jinja that transformers sets up. It may be rendered from
// several threads.
struct BridgeResult bridge_template_new(struct BridgeText source, struct BridgeTemplate** compiled);
void bridge_template_free(struct BridgeTemplate* compiled);

// Outputs the text, given the variables as a JSON object. A {% generation %} block is written
// between the variables `_generation_begin` and `_generation_end`, if they are set. `_time`, in
// seconds since 1970, takes the place of the clock.
struct BridgeResult bridge_template_render(const struct BridgeTemplate* compiled,
                                           struct BridgeText variables);

#ifdef __cplusplus
}
#endif
