// GPTQ-style error feedback, which rounds weights so that their errors cancel.
// jaxint8/_rounding/error_feedback.py explains it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/team.h"

namespace jaxint8 {

struct FeedbackJob {
  const float* exact;  // [depth][columns], in steps of the grid.
  int64_t depth, columns;
  // For each sweep, [k][j] is how much of input j's error goes to input k.
  std::vector<const float*> sweeps;
  int8_t* out;  // The rounded weights. They have headroom, so x86's int16 sums cannot saturate.
};

void RoundWithFeedback(const FeedbackJob& job, Pool& pool);

constexpr int64_t kInt4RoundingGroup = 32;

struct Int4Job {
  const float* exact;  // [depth][columns], in steps of the int8 grid.
  int64_t depth, columns;
  const float* feedback;    // A matrix like FeedbackJob's first sweep, or null.
  const float* importance;  // [depth]: the weight of each input's squared error.
  uint8_t* codes;           // [depth][columns], from 0 to 15.
  uint8_t* groups;          // [groups][columns]: 16 * zero point + step - 1.
};

// Rounds weights to four bits, and searches for each group's step and zero point.
void RoundToInt4(const Int4Job& job, Pool& pool);

}  // namespace jaxint8
