// A convolution and the pool that alone reads it, a band of lines at a time.
//
// A stem's floats are several times the size of L2, and its product is too shallow to hide storing
// them. Here they only pass through a band that stays in cache. The tiles are the usual ones.
#pragma once

#include "program/tile_plan.h"

namespace jaxint8 {

// Whether RunPooled can take the two stages. Otherwise they run one after the other.
bool PoolsInBands(const Stage& convolution, const Stage& pool, int64_t items, int threads);

// Runs both stages as RunByPixels would, except that the convolution's floats are not stored.
void RunPooled(const Stage& convolution, const Finisher& pool, const Frame& frame,
               const HeadInput& input, Backend backend, Team& team);

}  // namespace jaxint8
