// Linear and Attention in plain double precision, with bounds on what a device may lose.
#pragma once

#include <vector>

#include "unit/device/problems.h"
#include "unit/device/table.h"

namespace shardlm::test {

Estimates rounded_to(DType dtype, Estimates estimates);
Estimate product(Estimate left, Estimate right);
Estimate plus(Estimate sum, double term);
Estimates normalized(const Values& input, const NormValues& norm);
double activate(Activation activation, double x);
// What an activated gate multiplies.
double gated_value(Activation activation, double x);

// With bf16 weights there are two right answers: with the normalized input rounded, and without.
// One bound wide enough for both would hide a lost term.
std::vector<Estimates> reference(const LinearProblem& problem);

// A row for each wanted position, one sequence after another.
Estimates reference(const AttentionProblem& problem);

}  // namespace shardlm::test
