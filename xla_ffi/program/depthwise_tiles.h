// A depthwise convolution whose square window is read in place: from floats, or from codes with
// VNNI. Its kernels keep nothing from one line to the next, so a task is a tile of whole lines.
#pragma once

#include "program/by_pixels.h"

namespace jaxint8 {

// Of a stage that is otherwise fit to run by lines.
bool SlidesInPlace(const Stage& stage, const HeadInput& input);

void SlideInPlace(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                  const HeadInput& input, Team& team);

}  // namespace jaxint8
