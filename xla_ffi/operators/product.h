// A matrix product cut into tiles, which every operator is built on.
//
// A task is a block of rows by a strip of columns. A thread quantizes a block when it first needs
// it and keeps it for its next strips, so there is one parallel loop and no shared buffer, and the
// working memory depends on neither the number of rows nor the number of columns.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "base/team.h"
#include "gemm/select.h"
#include "gemm/weights.h"
#include "kernels/kernels.h"

namespace jaxint8 {

struct Product {
  Weights weights;
  const float* bias = nullptr;
  const float* range = nullptr;      // See QuantizeJob.
  const float* smoothing = nullptr;  // See QuantizeJob.
};

// Smooths and pads one row for MultiplyFloats. An infinity becomes NaN, as in a quantized row.
void PrepareFloats(const Product& product, const float* from, float* to);

// Dense rows of floats, or of codes (activations that are already quantized).
struct Rows {
  enum class Type { kFloat, kUint8, kInt8 };
  Type type = Type::kFloat;
  const void* data = nullptr;
  int64_t count = 0;
  const float* scales = nullptr;  // A scale for each row of codes. Null means 1.
  const int32_t* zero_points = nullptr;
  // Float rows can lie anywhere instead: then this holds an address for each.
  const float* const* addresses = nullptr;
  int64_t stride = 0;

  Rows Slice(int64_t first, int64_t rows) const;
};

struct Tile {
  int64_t first_row, rows, first_column, columns;
  void* sums;  // int32 before zero-point correction, or float if the input stays in float.
  int64_t stride;
  const RowScale* scales;
  int member;
};

class TiledProduct {
 public:
  // `column_step` is a multiple of 64. With `fixed_columns`, every strip is exactly that wide.
  TiledProduct(const Product& product, Backend backend, int64_t rows, Team& team,
               int64_t column_step = 64, bool fixed_columns = false);

  // Calls consume(tile) for every tile of rows x weights, on the team's threads.
  template <typename Consume>
  void Run(const Rows& rows, const Consume& consume, Order order = Order::kForwards) {
    ++run_;
    const int64_t strips = CeilDiv(product_.weights.columns, tiling_.columns);
    const auto body = [&](int64_t task, int member) {
      consume(Compute(rows, task / strips, task % strips, member));
    };
    team_.Run(CeilDiv(rows.count, tiling_.rows) * strips, body, order);
  }

  // Dequantizes a tile and adds the bias. `out` and `residual` point at the tile's corner.
  void Finish(const Tile& tile, float* out, int64_t stride,
              Activation activation = Activation::kNone, const float* residual = nullptr) const;
  // Finishes a tile in place, and returns its floats.
  float* Finish(const Tile& tile) const;

 private:
  struct Workspace;

  Workspace WorkspaceOf(int member) const;
  void LoadBlock(const Rows& block, const Workspace& workspace) const;
  Tile Compute(const Rows& rows, int64_t block, int64_t strip, int member) const;

  const Product product_;
  const Kernels& kernels_;
  Team& team_;
  const Tiling tiling_;
  const int64_t input_bytes_, workspace_bytes_;
  const Scratch<char> workspaces_;
  int64_t run_ = 0;
};

}  // namespace jaxint8
