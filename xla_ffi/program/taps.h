// The weights of some taps of a kernel, copied side by side.
//
// An output of a transposed convolution meets inputs under only one in stride^2 of its taps. The
// outputs that use the same taps are an ordinary convolution with those, on any engine.
#pragma once

#include "program/program.h"

namespace jaxint8 {

class TapWeights {
 public:
  // Points each stage that lists taps at its own weights, which last as long as this does.
  TapWeights(Program& program, Team& team);

 private:
  const Scratch<char> memory_;
};

}  // namespace jaxint8
