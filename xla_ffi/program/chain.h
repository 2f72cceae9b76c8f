// Takes a band of an image's lines through several stages, before the next band.
//
// What lies between the stages never leaves a core's cache, and threads meet once for all of them.
// Each thread has a part of the last stage's lines, and makes the lines that those need. So lines
// at the edge of a part are made twice. A band runs as a small image, by the usual schedule.
//
// Whether codes suit their range is known only afterwards. If some do not, nothing is kept.
#pragma once

#include "program/by_pixels.h"
#include "program/by_rows.h"
#include "program/input_codes.h"

namespace jaxint8 {

// Whether a segment of stages that read windows can run in bands, and gains by it.
bool RunsInBands(Stages chain, const Frame& frame, int threads);

// Returns false if codes within the chain were declined. With `kept`, the last stage stores its
// floats there and writes no codes. Otherwise it fills in `known`, which like `seconds` has an
// entry for each stage of the program.
bool RunInBands(Stages chain, const Frame& frame, const HeadInput& input, float* kept,
                KnownCodes* known, Backend backend, Team& team, double* seconds);

// How often a chain's bands have been kept, or not, so that tests can tell that they ran.
int64_t ChainsRun(bool kept);

}  // namespace jaxint8
