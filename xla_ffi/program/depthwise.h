// A depthwise convolution of codes (uint8 activations), a line at a time.
//
// Each line of the input is widened once, into pairs of neighbouring pixels, and stays in L1 for
// all the windows that cross it. One instruction then multiplies two taps. With a stride of 1, odd
// outputs begin in the middle of a pair, so they have weights of their own that are moved by a tap.
// It leaves to depthwise_tiles.h the windows that have kernels there.
#pragma once

#include "program/by_pixels.h"

namespace jaxint8 {

// Whether the stage and its input are of a kind that RunByLines takes.
bool RunsByLines(const Stage& stage, const HeadInput& input);

// As RunByPixels, for a stage that `RunsByLines`.
void RunByLines(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                const HeadInput& input, Team& team);

}  // namespace jaxint8
