#include "gemm/onednn.h"

#include <array>
#include <mutex>
#include <vector>

#include "base/arithmetic.h"
#include "base/recent.h"
#include "base/require.h"
#include "gemm/onednn_primitive.h"

namespace jaxint8::onednn {
namespace {

// The key of a cached primitive. Tiles come in few shapes whatever the batch or the sequence
// length, and scales are no part of the key.
using Key = std::array<int64_t, 12>;

Key KeyOf(const Int8Tile& tile, const Band* band) {
  if (!band) return {tile.rows, tile.depth, tile.columns};
  const BandAxis &y = band->lines, &x = band->blocks;  // The other fields follow from these.
  return {tile.rows, tile.depth, tile.columns, band->block, x.size,   x.outputs,
          x.taps,    x.stride,   x.before,     y.stride,    y.before, y.after};
}

struct SharedCache {
  std::mutex mutex;
  Recent<Key, Primitive, 512> primitives;
  int64_t built = 0;
};

SharedCache& Cache() {
  static auto* const cache = new SharedCache;  // XLA's threads may outlive static destructors.
  return *cache;
}

Primitive SharedPrimitive(const Int8Tile& tile, const Band* band) {
  SharedCache& cache = Cache();
  const std::lock_guard lock(cache.mutex);
  return cache.primitives.Find(KeyOf(tile, band), [&] {
    ++cache.built;
    return Primitive(tile, band);
  });
}

Primitive UsablePrimitive(const Int8Tile& tile, const Band* band) {
  Primitive primitive = SharedPrimitive(tile, band);
  Require(!primitive.implementation.empty(), "oneDNN has only a reference kernel for a ", tile.rows,
          " x ", tile.depth, " x ", tile.columns, " tile. Set JAXINT8_BACKEND=native.");
  return primitive;
}

bool HasIsa(dnnl::cpu_isa wanted) {
  const auto bits = static_cast<unsigned>(wanted);  // A later ISA's bits include the earlier's.
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// Returns the code (uint8 activation) that weight `k` multiplies in a row, or 0 for padding.
int CodeAt(const Int8Tile& tile, const Band* band, int64_t row, int64_t k) {
  if (!band) return tile.codes[row * tile.depth + k];
  const BandAxis &lines = band->lines, &blocks = band->blocks;
  const int64_t tap = k / band->block;
  const int64_t y = row / blocks.outputs * lines.stride + tap / blocks.taps - lines.before;
  const int64_t x = row % blocks.outputs * blocks.stride + tap % blocks.taps - blocks.before;
  const bool is_inside = y >= 0 && y < lines.size && x >= 0 && x < blocks.size;
  return is_inside ? tile.codes[(y * blocks.size + x) * band->block + k % band->block] : 0;
}

// The name of a primitive, if it gives the exact product of near-extreme codes and weight(k, n).
template <typename WeightAt>
std::optional<std::string> ExactKernel(int64_t width, std::array<int64_t, 3> shape,
                                       const WeightAt& weight, const Band* band = nullptr) try {
  const auto [rows, depth, columns] = shape;
  const int64_t panel_bytes = RoundUp(depth, width) * width;
  std::vector<uint8_t> codes(rows * depth + kRowSlack);
  std::vector<int8_t> panels(CeilDiv(columns, width) * panel_bytes);
  std::vector<int32_t> sums(rows * columns), exact(rows * columns);
  const Int8Tile tile{codes.data(), panels.data(), width,       panel_bytes, rows,
                      depth,        columns,       sums.data(), {}};
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = i % 23 ? 255 : i % 251;
  std::vector<int8_t> values(columns);
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t n = 0; n < columns; ++n) {
      values[n] = weight(k, n);
      panels[n / width * panel_bytes + k / 4 * width * 4 + n % width * 4 + k % 4] = values[n];
    }
    for (int64_t m = 0; m < rows; ++m) {
      const int code = CodeAt(tile, band, m, k);
      for (int64_t n = 0; n < columns; ++n) exact[m * columns + n] += code * values[n];
    }
  }
  const Primitive primitive(tile, band);
  if (primitive.implementation.empty()) return std::nullopt;
  BoundPrimitive(primitive).Run(tile);
  return sums == exact ? std::optional(primitive.implementation) : std::nullopt;
} catch (const dnnl::error&) {
  return std::nullopt;  // No such primitive on this CPU.
}

std::string IsaOf(const std::string& implementation) {
  return implementation.substr(implementation.find(':') + 1);
}

std::optional<Route> TryRoute(int64_t width) {
  const auto with_headroom = [](int64_t k, int64_t n) { return (k * 37 + n * 11) % 129 - 64; };
  const auto full_range = [](int64_t, int64_t n) { return n % 2 ? 127 : -128; };
  const auto large_sums = [](int64_t k, int64_t n) { return 64 - (k * k + n) % 7; };
  if (!ExactKernel(width, {1, 72, 80}, with_headroom)) return std::nullopt;
  const std::optional<std::string> name = ExactKernel(width, {37, 200, 144}, with_headroom);
  if (!name) return std::nullopt;
  Route route{*name, width, /*saturates=*/true, /*rounds=*/true, /*band_implementation=*/""};
  if (width == kMatmulPanel) {
    const bool has_vnni =
        HasIsa(dnnl::cpu_isa::avx2_vnni) || HasIsa(dnnl::cpu_isa::avx512_core_vnni);
    route.saturates = !has_vnni || !ExactKernel(width, {17, 64, 64}, full_range);
    route.rounds = !ExactKernel(width, {17, 2112, 16}, large_sums);
    const Band band{{2, 3, 1, 1, 1, 0}, {12, 3, 1, 12, 1, 1}, 256};
    const auto convolution = ExactKernel(width, {12, 2304, width}, large_sums, &band);
    // Beside AMX, a convolution on VNNI would be the slower choice.
    if (convolution && IsaOf(*convolution) == IsaOf(*name))
      route.band_implementation = *convolution;
  } else if (width == kNarrowBlock) {
    const Band band{{3, 3, 2, 2, 1, 1}, {14, 6, 2, 5}, kNarrowBlock};
    route.band_implementation =
        ExactKernel(width, {10, 144, 16}, with_headroom, &band).value_or("");
  }
  return route;
}

}  // namespace

std::string Version() {
  const dnnl_version_t& version = *dnnl_version();
  return std::to_string(version.major) + "." + std::to_string(version.minor) + "." +
         std::to_string(version.patch);
}

IsaLimit AllowedIsa() {
  if (HasIsa(dnnl::cpu_isa::avx512_core_vnni)) return IsaLimit::kNone;
  if (HasIsa(dnnl::cpu_isa::avx512_core)) return IsaLimit::kAvx512;
  return HasIsa(dnnl::cpu_isa::avx2) ? IsaLimit::kAvx2 : IsaLimit::kBelowAvx2;
}

const std::optional<Route>& FindRoute() {
  static const auto* const route = new std::optional<Route>([]() -> std::optional<Route> {
    if (!HasIsa(dnnl::cpu_isa::avx2)) return std::nullopt;
    for (const int64_t width : {kMatmulPanel, int64_t{16}, int64_t{8}}) {
      if (auto found = TryRoute(width)) return found;
    }
    return std::nullopt;
  }());
  return *route;
}

bool Takes(const Int8Tile& tile, const Band& band) {
  // Any other kernel has not been checked, and may lack VNNI.
  const auto ask = [&] {
    return SharedPrimitive(tile, &band).implementation == FindRoute()->band_implementation;
  };
  thread_local Recent<Key, bool, 256> answers;
  return answers.Find(KeyOf(tile, &band), ask);
}

std::string Prepare(const Int8Tile& tile, const Band* band) {
  return UsablePrimitive(tile, band).implementation;
}

void Run(const Int8Tile& tile, const Band* band) {
  // Room for all the shapes of a deep network, which would otherwise push each other out in turn.
  thread_local Recent<Key, BoundPrimitive, 256> bound;
  const auto bind = [&] { return BoundPrimitive(UsablePrimitive(tile, band)); };
  bound.Find(KeyOf(tile, band), bind).Run(tile);
}

CacheCounts CountPrimitives() {
  SharedCache& cache = Cache();
  const std::lock_guard lock(cache.mutex);
  return {static_cast<int64_t>(cache.primitives.size()), cache.built};
}

}  // namespace jaxint8::onednn
