// A depthwise convolution whose square window is read in place: from floats, or from codes with
// VNNI. Its kernels keep nothing from one line to the next, so a task is a tile of whole lines.
#pragma once

#include "program/by_pixels.h"

namespace jaxint8 {

// Whether SlideInPlace has a kernel for a stage that meets the other conditions of RunsByLines.
bool SlidesInPlace(const Stage& stage, const HeadInput& input);

void SlideInPlace(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                  const HeadInput& input, Team& team);

}  // namespace jaxint8
