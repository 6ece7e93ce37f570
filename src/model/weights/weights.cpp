#include "model/weights/weights.h"

namespace shardlm {

OuterWeights arrange_outer(const ModelSpec& spec, const Arranger& arranger) {
  const auto table = [&](ParameterId weight) {
    return arranger.cut({{.weight = weight}},
                        arranger.partition().of_vocabulary(arranger.rows_of(weight)));
  };
  OuterWeights outer{.embedding = table(spec.embedding), .embedding_scale = spec.embedding_scale};
  if (const auto positions = spec.position_embedding) {
    outer.position_embedding =
        arranger.stack({{{.weight = *positions}, {0, arranger.rows_of(*positions)}}}).matrices[0];
  }
  outer.final_norm = arranger.norm(spec.final_norm);
  outer.head = spec.head == spec.embedding ? outer.embedding : table(spec.head);
  return outer;
}

}  // namespace shardlm
