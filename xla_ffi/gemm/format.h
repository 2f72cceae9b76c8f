// How the integers of packed weights are stored.
//
// Every format holds an int8 matrix in panels, with the same header, scales, sums and bundle around
// them: see weights.h. So epilogues, threads and operators are the same for all, and a format only
// says how large its panels are and how they are read.
#pragma once

#include <cstdint>

#include "kernels/kernels.h"

namespace jaxint8 {

class Engine;
struct Band;
struct Weights;

struct WeightFormat {
  const char* name;
  int32_t magic, group;  // The values of these fields in the packed header.
  // Whether its panels are the int8 values themselves, which convolutions and oneDNN read in place.
  bool is_plain;
  double weight_bytes;

  int64_t (*panel_bytes)(int64_t depth, int64_t width);
  // Multiplies a tile exactly, on any engine. The tile's weights are a part of `weights`.
  void (*multiply)(const Engine&, const Int8Tile&, const Weights& weights, const Band*);
  void (*multiply_floats)(const MixedTile&);
  // Reads `count` values of one column in their natural order, from input `first` on. `first` is a
  // multiple of kColumnRun, and `count` at most kColumnRun. It may write up to kColumnRun values.
  void (*read_column)(const Weights&, int64_t column, int64_t first, int64_t count, int8_t* values);
};

constexpr int64_t kColumnRun = 512;

extern const WeightFormat kInt8Format, kInt4Format;

}  // namespace jaxint8
