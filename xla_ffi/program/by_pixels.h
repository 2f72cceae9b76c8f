// The schedule of a stage that reads windows: tiles of pixels by channels, which threads share.
#pragma once

#include "program/tile_plan.h"

namespace jaxint8 {

// Runs the stage of `finisher`. `follower` is null, or finishes a copy or a pool that reads what
// `finisher` stores. The extents (observed ranges) of both their targets are widened.
void RunByPixels(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                 const HeadInput& input, Backend backend, Team& team);

}  // namespace jaxint8
