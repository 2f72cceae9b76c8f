// Runs a chain, which is a depth-first block of convolutions. A band of an image's lines goes
// through all of its stages before the next band does.
//
// What lies between the stages never leaves a core's cache, and threads meet once for all of them.
// Each thread has a part of the last stage's lines, and makes the lines that those need. So lines
// at the edge of a part are made twice. A band runs as a small image, by the usual schedule.
//
// Whether the quantized activations fit their static ranges is known only afterwards. If some do
// not, the results are discarded.
#pragma once

#include "program/by_pixels.h"
#include "program/by_rows.h"
#include "program/input_codes.h"

namespace jaxint8 {

// Whether a segment of stages that read windows can run in bands, and gains by it.
bool RunsInBands(Stages chain, const Frame& frame, int threads);

// Runs a chain, and returns false if a range check within it failed. With `kept`, the last stage
// stores its floats there and writes no codes. Otherwise it fills in `known`, which like `seconds`
// has an entry for each stage of the program.
bool RunInBands(Stages chain, const Frame& frame, const HeadInput& input, float* kept,
                KnownCodes* known, Backend backend, Team& team, double* seconds);

// Counts the chains whose results were kept, or discarded, so that tests can tell that they ran.
int64_t ChainsRun(bool kept);

}  // namespace jaxint8
