// Rounds weights so that their errors cancel. jaxint8/_rounding/error_feedback.py explains it.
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
  int8_t* out;  // With headroom.
};

void RoundWithFeedback(const FeedbackJob& job, Pool& pool);

}  // namespace jaxint8
