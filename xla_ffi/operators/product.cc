#include "operators/product.h"

#include <cmath>
#include <cstring>

#include "gemm/machine.h"
#include "gemm/multiply.h"

namespace jaxint8 {
namespace {

struct alignas(64) LoadedBlock {
  int64_t run, block;
};

Tiling TilingOf(const Weights& weights, Backend backend, int64_t rows, int threads,
                int64_t column_step, bool fixed_columns) {
  Tiling tiling = ChooseTiling(backend, ShapeOf(rows, weights), column_step, threads);
  if (fixed_columns) tiling.columns = column_step;
  return tiling;
}

int64_t RowBytes(const Weights& weights) {
  if (weights.floats) return weights.depth * sizeof(float);
  return RoundUp(weights.depth, 8) * (weights.TakesFloats() ? sizeof(float) : 1);
}

// Copies rows that are already quantized into depth order. Signed codes become unsigned by adding
// 128 to them and to their zero point.
void CopyCodes(const Rows& block, int64_t depth, uint8_t* codes, RowScale* scales) {
  const int32_t offset = block.type == Rows::Type::kInt8 ? 128 : 0;
  const uint64_t flip = offset * uint64_t{0x0101010101010101};
  const int64_t stride = RoundUp(depth, 8);
  for (int64_t row = 0; row < block.count; ++row) {
    uint8_t* const to = codes + row * stride;
    std::memset(to + stride - 8, 0, 8);
    std::memcpy(to, static_cast<const uint8_t*>(block.data) + row * block.stride, depth);
    for (int64_t k = 0; k < stride; k += 8) {
      uint64_t eight;
      std::memcpy(&eight, to + k, 8);
      const uint64_t differing = (eight ^ eight >> 16) & 0xffff0000;  // Swaps 2 3 with 4 5.
      eight ^= differing ^ differing << 16 ^ flip;
      std::memcpy(to + k, &eight, 8);
    }
    const uint32_t zero_point = block.zero_points ? block.zero_points[row] : 0;
    scales[row] = {block.scales ? block.scales[row] : 1, static_cast<int32_t>(zero_point + offset)};
  }
}

}  // namespace

void PrepareFloats(const Product& product, const float* from, float* to) {
  const int64_t depth = product.weights.depth;
  for (int64_t k = 0; k < depth; ++k) to[k] = from[k] + from[k] * 0;
  if (const float* const centres = product.smoothing) {
    for (int64_t k = 0; k < depth; ++k) to[k] = (to[k] - centres[k]) * centres[depth + k];
    if (Rotates(centres, depth)) ThisMachine().kernels->rotate(to, depth);
  }
  std::fill(to + depth, to + RowBytes(product.weights) / sizeof(float), 0);
}

Rows Rows::Slice(int64_t first, int64_t rows) const {
  Rows slice = *this;
  slice.count = rows;
  const int64_t element_bytes = type == Type::kFloat ? sizeof(float) : 1;
  if (data) slice.data = static_cast<const char*>(data) + first * stride * element_bytes;
  if (addresses) slice.addresses += first;
  if (scales) slice.scales += first;
  if (zero_points) slice.zero_points += first;
  return slice;
}

struct TiledProduct::Workspace {
  LoadedBlock* loaded;
  char* inputs;
  int32_t* sums;
  RowScale* scales;
  const float** addresses;
};

TiledProduct::TiledProduct(const Product& product, Backend backend, int64_t rows, Team& team,
                           int64_t column_step, bool fixed_columns)
    : product_(product),
      kernels_(*ThisMachine().kernels),
      team_(team),
      tiling_(TilingOf(product.weights, backend, rows, team.size(), column_step, fixed_columns)),
      input_bytes_(RoundUp(tiling_.rows * RowBytes(product.weights) + kRowSlack, 64)),
      workspace_bytes_(RoundUp(sizeof(LoadedBlock) + input_bytes_ +
                                   tiling_.rows * (tiling_.columns * sizeof(int32_t) +
                                                   sizeof(RowScale) + sizeof(float*)),
                               128)),
      workspaces_(team.size() * workspace_bytes_) {
  for (int member = 0; member < team.size(); ++member) *WorkspaceOf(member).loaded = {0, 0};
}

TiledProduct::Workspace TiledProduct::WorkspaceOf(int member) const {
  Workspace workspace;
  workspace.loaded = reinterpret_cast<LoadedBlock*>(&workspaces_[member * workspace_bytes_]);
  workspace.inputs = reinterpret_cast<char*>(workspace.loaded + 1);
  workspace.sums = reinterpret_cast<int32_t*>(workspace.inputs + input_bytes_);
  workspace.scales = reinterpret_cast<RowScale*>(workspace.sums + tiling_.rows * tiling_.columns);
  workspace.addresses = reinterpret_cast<const float**>(workspace.scales + tiling_.rows);
  return workspace;
}

void TiledProduct::LoadBlock(const Rows& block, const Workspace& workspace) const {
  const int64_t depth = product_.weights.depth;
  uint8_t* const codes = reinterpret_cast<uint8_t*>(workspace.inputs);
  if (block.type != Rows::Type::kFloat) return CopyCodes(block, depth, codes, workspace.scales);

  const float* const* addresses = block.addresses;
  if (!addresses) {
    for (int64_t row = 0; row < block.count; ++row) {
      workspace.addresses[row] = static_cast<const float*>(block.data) + row * block.stride;
    }
    addresses = workspace.addresses;
  }
  if (product_.weights.TakesFloats()) {
    for (int64_t row = 0; row < block.count; ++row) {
      char* const to = workspace.inputs + row * RowBytes(product_.weights);
      PrepareFloats(product_, addresses[row], reinterpret_cast<float*>(to));
    }
  } else {
    kernels_.quantize({addresses, block.count, depth, product_.range, product_.smoothing, codes,
                       RoundUp(depth, 8), workspace.scales});
  }
}

Tile TiledProduct::Compute(const Rows& rows, int64_t block, int64_t strip, int member) const {
  const Weights& weights = product_.weights;
  const Workspace workspace = WorkspaceOf(member);
  Tile tile;
  tile.first_row = block * tiling_.rows;
  tile.rows = std::min(tiling_.rows, rows.count - tile.first_row);
  tile.first_column = strip * tiling_.columns;
  tile.columns = std::min(tiling_.columns, weights.columns - tile.first_column);
  tile.sums = workspace.sums;
  tile.stride = RoundUp(tile.columns, weights.TakesFloats() ? kFloatPanel : 16);
  tile.scales = weights.TakesFloats() ? nullptr : workspace.scales;
  tile.member = member;

  if (workspace.loaded->run != run_ || workspace.loaded->block != block) {
    LoadBlock(rows.Slice(tile.first_row, tile.rows), workspace);
    *workspace.loaded = {run_, block};
  }
  if (weights.TakesFloats()) {
    MultiplyFloats(reinterpret_cast<const float*>(workspace.inputs), tile.rows, weights,
                   tile.first_column, tile.stride, static_cast<float*>(tile.sums));
  } else {
    MultiplyTile(*tiling_.engine, reinterpret_cast<const uint8_t*>(workspace.inputs), tile.rows,
                 weights, tile.first_column, tile.stride, workspace.sums);
  }
  return tile;
}

void TiledProduct::Finish(const Tile& tile, float* out, int64_t stride, Activation activation,
                          const float* residual) const {
  const auto from_first = [&](auto* columns) {
    return columns ? columns + tile.first_column : nullptr;
  };
  kernels_.finish({tile.sums, tile.stride, tile.rows, tile.columns, tile.scales,
                   from_first(product_.weights.scales), from_first(product_.weights.sums),
                   from_first(product_.bias), activation, residual, stride, out, stride});
}

float* TiledProduct::Finish(const Tile& tile) const {
  float* const out = static_cast<float*>(tile.sums);
  Finish(tile, out, tile.stride);
  return out;
}

}  // namespace jaxint8
