// The schedule of stages that treat each row alone.
//
// A block of rows goes through a whole segment while it is in cache, and threads that have blocks
// of their own never meet. With few rows, the threads share the columns of each product instead.
#pragma once

#include "program/frame.h"

namespace jaxint8 {

struct Stages {
  const Stage *first, *last;
  const Stage* begin() const { return first; }
  const Stage* end() const { return last; }
};

// Appends the work of some stages to `shapes`, for choosing the number of threads.
void AddShapes(Stages stages, int64_t items, std::vector<ProductShape>& shapes);

// Runs a segment of stages. `seconds` gets the time of each.
void RunByRows(Stages segment, const Frame& frame, Backend backend, Team& team, double* seconds);

// Runs a stage that reduces over each item's pixels, in parts that do not depend on the threads.
void RunTotals(const Stage& stage, const Frame& frame, Team& team);

}  // namespace jaxint8
