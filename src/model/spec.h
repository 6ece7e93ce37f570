// A model's architecture as data: what each layer computes, and a table of its parameters.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/layers/assistant.h"
#include "model/layers/prediction_head.h"

namespace shardlm {

// Rotary position embedding, with any scaling already applied.
struct RopeSpec {
  std::vector<float> frequencies;
  float scale = 1;
  // What they were made from, as a GGUF file states it. The factor is linear scaling's, or with a
  // context YaRN's.
  double theta = 0;
  double factor = 1;
  int64_t yarn_context = 0;
  bool yarn_truncates = true;
};

struct ScaledRope {
  RopeSpec rope;
  // The longest sequence that it is for.
  int64_t context = 0;
};

struct ModelSpec {
  // config.json's model_type.
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  // The longest sequence, prompt and reply together.
  int64_t context = 0;
  // The embedding's type in the checkpoint or, with no weights at hand, what config.json says.
  std::optional<DType> stored_dtype;
  // Of the cached keys and values. Unset: the type of the activations.
  std::optional<DType> kv_dtype;

  ParameterId embedding = 0;
  // Multiplies what is looked up, but not a tied head.
  float embedding_scale = 1;
  // As in PyTorch's Embedding, looking this token up gives its row no gradient.
  std::optional<int64_t> padding_id;
  // What a text starts with, if the config says.
  std::optional<int32_t> bos_id;
  // Learned absolute positions: [context, hidden].
  std::optional<ParameterId> position_embedding;
  std::optional<LayerInputsSpec> layer_inputs;
  // How many of `hidden` the residual has. With more than one, the head reads a mix of them.
  int64_t streams = 1;
  std::optional<StreamMixSpec> final_mix;
  std::vector<RopeSpec> ropes;
  // LongRoPE's other rope, for sequences past `context`.
  std::optional<ScaledRope> long_rope;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  ParameterId head = 0;
  float logit_scale = 1;
  // As in SoftCap. 0: none.
  float logit_cap = 0;
  // What training multiplies the routers' balancing loss by. 0: the config leaves it out.
  double balancing_coefficient = 0;
  // One of these, only if it is to draft. Its parameters are the last, and are named as a head's.
  std::optional<PredictionHeadSpec> prediction_head;
  std::optional<AssistantSpec> assistant;
  // Steps are to multiply as many rows as they would beside that head, even without it.
  bool rounds_as_with_head = false;

  // It is run for its last hidden states, and gives no logits.
  bool embeds = false;

  std::vector<Parameter> parameters;
  // Those that the parameters have factors of.
  std::vector<AdapterId> adapters;
  // Checkpoints and adapters may have tensors in these, which nothing reads.
  std::vector<std::string> unused_modules;

  int64_t residual_columns() const { return streams * hidden; }
  // What goes from block to block for each token: the residual, then the layers' inputs.
  int64_t carried_columns() const;
  // The first whose keys and values a later layer reads.
  std::optional<int64_t> first_lending_layer() const;
  // After it, no layer keeps anything of a token.
  int64_t last_caching_layer() const;

  // Of each part of each layer, and of the head.
  std::vector<LayerTraits> layer_traits() const;
  // Names the kinds of layer without that trait, as in "attention sinks and clamped experts". May
  // be empty.
  std::string layers_without(bool LayerTraits::* trait) const;
  bool has_experts() const;
  bool has_drafter() const { return prediction_head || assistant; }
  void drop_drafter();
  // Sets `embeds`. A checkpoint may then lack the head.
  void drop_head();
  // On the disk. No count of parameters or of memory includes them.
  int64_t ngram_table_bytes() const;
  // Whether the last MLP also takes the tokens that predict nothing, as a prediction head needs.
  bool keeps_all_rows() const { return prediction_head || rounds_as_with_head; }

  // Takes the long rope, if there is one and so many tokens need it. It then turns every sequence:
  // were it chosen by a sequence's length, cached keys would go stale as that grows.
  void stretch_context(std::optional<int64_t> tokens);
};

}  // namespace shardlm
