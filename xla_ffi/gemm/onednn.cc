#include "gemm/onednn.h"

#include <array>
#include <mutex>
#include <vector>

#include "base/arithmetic.h"
#include "base/recent.h"
#include "gemm/onednn_primitive.h"

namespace jaxint8::onednn {
namespace {

// Tiles come in few shapes whatever the batch or the sequence length, and scales are no part of
// the key.
using Shape = std::array<int64_t, 3>;

struct SharedCache {
  std::mutex mutex;
  Recent<Shape, Primitive, 512> primitives;
  int64_t built = 0;
};

SharedCache& Cache() {
  static auto* const cache = new SharedCache;  // XLA's threads may outlive static destructors.
  return *cache;
}

bool HasIsa(dnnl::cpu_isa wanted) {
  const auto bits = static_cast<unsigned>(wanted);  // A later ISA's bits include the earlier's.
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// Whether a primitive gives the exact product of near-extreme codes and weight(k, n).
template <typename WeightAt>
bool IsExact(int64_t width, Shape shape, const WeightAt& weight, std::string& implementation) {
  const auto [rows, depth, columns] = shape;
  const int64_t panel_bytes = RoundUp(depth, width) * width;
  std::vector<uint8_t> codes(rows * depth + kRowSlack);
  std::vector<int8_t> panels(CeilDiv(columns, width) * panel_bytes);
  std::vector<int32_t> sums(rows * columns), exact(rows * columns);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = i % 23 ? 255 : i % 251;
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t n = 0; n < columns; ++n) {
      const int8_t value = weight(k, n);
      panels[n / width * panel_bytes + k / 4 * width * 4 + n % width * 4 + k % 4] = value;
      for (int64_t m = 0; m < rows; ++m) exact[m * columns + n] += codes[m * depth + k] * value;
    }
  }
  const Int8Tile tile{codes.data(), panels.data(), width,       panel_bytes, rows,
                      depth,        columns,       sums.data(), {}};
  const Primitive primitive(tile);
  BoundPrimitive(primitive).Run(tile);
  implementation = primitive.implementation;
  return sums == exact;
}

std::optional<Route> TryRoute(int64_t width) try {
  std::string name;
  const auto with_headroom = [](int64_t k, int64_t n) { return (k * 37 + n * 11) % 129 - 64; };
  const auto full_range = [](int64_t, int64_t n) { return n % 2 ? 127 : -128; };
  const auto large_sums = [](int64_t k, int64_t n) { return 64 - (k * k + n) % 7; };
  if (!IsExact(width, {1, 72, 80}, with_headroom, name) ||
      !IsExact(width, {37, 200, 144}, with_headroom, name)) {
    return std::nullopt;
  }
  Route route{name, width, true, true, {}, 1};
  if (width == kMatmulPanel) {
    const bool has_vnni =
        HasIsa(dnnl::cpu_isa::avx2_vnni) || HasIsa(dnnl::cpu_isa::avx512_core_vnni);
    route.saturates = !has_vnni || !IsExact(width, {17, 64, 64}, full_range, name);
    route.rounds = !IsExact(width, {17, 2112, 16}, large_sums, name);
  }
  SetTraits(route);
  return route;
} catch (const dnnl::error&) {
  return std::nullopt;  // No such primitive on this CPU.
} catch (const std::invalid_argument&) {
  return std::nullopt;  // Only a reference kernel.
}

}  // namespace

void SetTraits(Route& route) {
  const auto has = [&](const char* part) {
    return route.implementation.find(part) != std::string::npos;
  };
  // Without VNNI, a vector of products takes three instructions.
  route.tile = {(has("avx512") ? 64.0 : 32.0) / (route.saturates ? 3 : 1), 6};
  if (has("amx")) route.tile = {1024, 16}, route.fewest_rows = 4;  // Untested on such a CPU.
}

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

void Multiply(const Int8Tile& tile) {
  thread_local Recent<Shape, BoundPrimitive, 64> bound;
  const Shape shape{tile.rows, tile.depth, tile.columns};
  const auto bind = [&] {
    SharedCache& cache = Cache();
    const std::lock_guard lock(cache.mutex);
    return BoundPrimitive(cache.primitives.Find(shape, [&] {
      ++cache.built;
      return Primitive(tile);
    }));
  };
  bound.Find(shape, bind).Run(tile);
}

CacheCounts CountPrimitives() {
  SharedCache& cache = Cache();
  const std::lock_guard lock(cache.mutex);
  return {static_cast<int64_t>(cache.primitives.size()), cache.built};
}

}  // namespace jaxint8::onednn
