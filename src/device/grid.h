// Gradients that are the same in whichever order they are added. Only CPUs have them.
//
// Each term is computed in f32 from one sequence alone, and rounded to a multiple of the grid's
// step. Sums of those are kept in f64, where they are exact while they stay below 2^13.
#pragma once

namespace shardlm {

// A ten-thousandth of Adam's usual epsilon, so a step cannot tell a gradient from its rounding.
constexpr float grid_step = 0x1p-40F;

}  // namespace shardlm
