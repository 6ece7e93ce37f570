// A C interface to the Rust crates tokenizers, minijinja, llguidance, flate2, zstd and parquet.
// Text is UTF-8 and carries its size.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct BridgeTokenizer;
struct BridgeTemplate;
struct BridgeGrammarCompiler;
struct BridgeMatcher;
struct BridgeUnpacker;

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

// Reads the text of a tokenizer.json, with its truncation, padding and dropout turned off. A const
// tokenizer may be used from several threads. No call starts a thread.
struct BridgeResult bridge_tokenizer_new(struct BridgeText json,
                                         struct BridgeTokenizer** tokenizer);
void bridge_tokenizer_free(struct BridgeTokenizer* tokenizer);

// Outputs a JSON object with tokenizer.json's "normalizer", "pre_tokenizer", "decoder" and
// "added_tokens" (without ids), and "bpe": the model's options, or null for another kind of model.
struct BridgeResult bridge_tokenizer_pipeline(const struct BridgeTokenizer* tokenizer);

// Takes a list of such added tokens. They are added, or change those with the same content.
struct BridgeResult bridge_tokenizer_add_tokens(struct BridgeTokenizer* tokenizer,
                                                struct BridgeText json, bool split_special_tokens);

// Outputs the ids, as uint32_t in the host's byte order. No added token takes in a character that
// starts at one of the ascending `offsets`.
struct BridgeResult bridge_tokenizer_encode(const struct BridgeTokenizer* tokenizer,
                                            struct BridgeText text, const uint32_t* offsets,
                                            size_t count, bool add_special_tokens);

// Outputs three such numbers for each token: its id, and the offsets in the text at which its bytes
// begin and end.
struct BridgeResult bridge_tokenizer_locate(const struct BridgeTokenizer* tokenizer,
                                            struct BridgeText text, const uint32_t* offsets,
                                            size_t count, bool add_special_tokens);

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

// Takes the bytes of each token, which need not be UTF-8. A token without any is never allowed. The
// id `count` stands for the end of the text. A compiler may be used from several threads.
struct BridgeResult bridge_grammar_compiler_new(const struct BridgeText* tokens, size_t count,
                                                struct BridgeGrammarCompiler** compiler);
void bridge_grammar_compiler_free(struct BridgeGrammarCompiler* compiler);

// Compiles a grammar in llguidance's dialect of Lark, on a thread of its own, and waits for it.
struct BridgeResult bridge_matcher_new(const struct BridgeGrammarCompiler* compiler,
                                       struct BridgeText lark, struct BridgeMatcher** matcher);
struct BridgeResult bridge_matcher_copy(const struct BridgeMatcher* original,
                                        struct BridgeMatcher** matcher);
void bridge_matcher_free(struct BridgeMatcher* matcher);

// Writes a bit for each id, the end's too: whether it may come next.
struct BridgeResult bridge_matcher_mask(struct BridgeMatcher* matcher, uint32_t* words,
                                        size_t count);
struct BridgeResult bridge_matcher_accept(struct BridgeMatcher* matcher, uint32_t id);

// Whether the token may come next.
bool bridge_matcher_allows(struct BridgeMatcher* matcher, uint32_t id);
// Spells the text that must come next with the longest tokens. Returns their number, and writes the
// first if there is one.
size_t bridge_matcher_forced(struct BridgeMatcher* matcher, uint32_t* first);

// Whether only the end can come next.
bool bridge_matcher_complete(const struct BridgeMatcher* matcher);

// Each reads a file that is open at its start, through a copy of the descriptor.
struct BridgeResult bridge_gzip_new(int descriptor, struct BridgeUnpacker** unpacker);
struct BridgeResult bridge_zstd_new(int descriptor, struct BridgeUnpacker** unpacker);
// The first outputs a JSON list of names. The second takes such a list, and unpacks those columns
// as JSON Lines, a row to a piece.
struct BridgeResult bridge_parquet_columns(int descriptor);
struct BridgeResult bridge_parquet_new(int descriptor, struct BridgeText columns,
                                       struct BridgeUnpacker** unpacker);
void bridge_unpacker_free(struct BridgeUnpacker* unpacker);

// Outputs the next piece, which need not be UTF-8, or nothing at the end.
struct BridgeResult bridge_unpacker_next(struct BridgeUnpacker* unpacker);

#ifdef __cplusplus
}
#endif
