// Attention of very few queries, which is bound by reading the keys and values.
//
// A few heads would not keep the threads busy, so the keys are cut into parts, each with a softmax
// of its own, and those are then combined. The cuts are fixed, so no result depends on the threads.
#pragma once

#include "operators/attention.h"

namespace jaxint8 {

bool SuitsParts(const Attention& attention);

void AttendInParts(const Attention& attention, Pool& pool);

}  // namespace jaxint8
