// Decides what each step of a network stores, and where in one image's working memory.
#pragma once

#include <vector>

#include "operators/network.h"

namespace jaxint8 {

constexpr int64_t kNowhere = -1;

// Places are offsets in bytes.
struct PlannedStep {
  std::vector<int32_t> readers;  // The steps whose codes its epilogue writes.
  bool quantizes = false;        // Whether it must make its own codes, from floats.
  int64_t codes = kNowhere;      // Those that it reads.
  int64_t floats = kNowhere;     // Those that it makes, unless they are a result or are not needed.
};

struct NetworkPlan {
  std::vector<PlannedStep> steps;
  int64_t bytes;
};

NetworkPlan PlanNetwork(const Network& network);

}  // namespace jaxint8
