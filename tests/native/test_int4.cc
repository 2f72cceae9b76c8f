// 4-bit weights: exact sums at the edges of groups and tiles, and what becomes of damaged bytes.
#include "fixtures.h"
#include "operators/dense.h"
#include "operators/look_up.h"

namespace jaxint8 {
namespace {

Rows CodesOf(const Array<uint8_t>& codes, int64_t depth) {
  const int64_t rows = codes.size() / depth;
  return {Rows::Type::kUint8, codes.data(), rows, nullptr, nullptr, nullptr, depth};
}

void CheckSums(int64_t rows, int64_t depth, int64_t columns, Kind kind, Pool& pool) {
  std::snprintf(current_case, sizeof current_case, "kind %d, shape %ld x %ld x %ld",
                static_cast<int>(kind), rows, depth, columns);
  Layer layer({depth, columns, 1}, kind);
  layer.product.weights.cold = Between(0, 1);
  const auto codes = Random<uint8_t>(rows * depth, kind == Kind::kExtremeInt4 ? 255 : 0, 255);
  std::vector<int32_t> exact(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    exact[i] = layer.Dot<int64_t>(&codes[i / columns * depth], i % columns);
  }
  for (const Backend backend : Backends()) {
    Array<int32_t> out(rows * columns);
    Matmul(CodesOf(codes, depth), layer.product.weights, out.data(), backend, pool);
    CHECK(std::equal(exact.begin(), exact.end(), out.begin()));
  }
}

void SumsAreExact(Pool& pool) {
  for (const Kind kind : {Kind::kInt4, Kind::kExtremeInt4}) {
    for (int64_t depth = 1; depth <= 290; depth += depth < 40 ? 1 : 5) {
      CheckSums(Between(1, 7), depth, Between(1, 150), kind, pool);
    }
    for (int64_t rows = 1; rows <= 40; ++rows) {
      CheckSums(rows, Between(1, 300), Between(1, 150), kind, pool);
    }
    CheckSums(1, kMostDepth, 33, kind, pool);
    CheckSums(26, kMostDepth, 4, kind, pool);
    CheckSums(200, 161, 200, kind, pool);
  }
}

bool IsRefused(const WeightFormat& format, const Array<int8_t>& packed, WeightShape shape,
               int64_t width = ThisMachine().panel_width) try {
  ViewPackedWeights(format, packed.data(), packed.size(), shape, width);
  return false;
} catch (const std::exception&) {
  return true;
}

void HeadersAndSizesAreChecked() {
  const WeightShape shape{100, 70, 1};
  const Array<int8_t> packed = Layer(shape, Kind::kInt4).packed();
  CHECK(!IsRefused(kInt4Format, packed, shape) && IsRefused(kInt8Format, packed, shape));
  CHECK(IsRefused(kInt4Format, Layer(shape, Kind::kHeadroom).packed(), shape));
  for (const int field : {0, 1, 2, 3, 4, 8}) {  // All but the bounds and the stamp.
    Array<int8_t> edited = packed;
    edited[4 * field] ^= 16;
    CHECK(IsRefused(kInt4Format, edited, shape));
  }
  for (const int64_t bytes :
       {int64_t{40}, int64_t(packed.size() - 4), int64_t(packed.size() + 4)}) {
    Array<int8_t> cut = packed;
    cut.resize(bytes);
    CHECK(IsRefused(kInt4Format, cut, shape));
  }
  CHECK(IsRefused(kInt4Format, packed, {100, 70, 1, 100, /*has_windows=*/true}));
  Array<int8_t> gated = packed;  // Of the same size.
  gated[8] = 35, gated[12] = 2;
  CHECK(IsRefused(kInt4Format, gated, {100, 35, 2}));
  Array<int8_t> depthwise = packed;
  depthwise[16] = kDepthwisePanel;
  CHECK(IsRefused(kInt4Format, depthwise, shape, kDepthwisePanel));
}

// Steps and zero points whose values leave int8 give no promised sums. The rows still agree.
void AnyPanelsAreSafeToRead(Pool& pool) {
  for (int round = 0; round < 24; ++round) {
    const int64_t rows = Between(2, 40), columns = Between(1, round ? 150 : 4);
    const WeightShape shape{round ? Between(1, 300) : kMostDepth, columns, 1};
    Array<int8_t> packed = Layer(shape, Kind::kInt4).packed();
    for (size_t at = 256; at < packed.size(); ++at) packed[at] = Between(-128, 127);
    const Weights weights = ViewPackedWeights(kInt4Format, packed.data(), packed.size(), shape,
                                              ThisMachine().panel_width);
    Array<int32_t> out(rows * columns);
    Matmul(CodesOf(Array<uint8_t>(rows * shape.depth, 255), shape.depth), weights, out.data(),
           Backend::kNative, pool);
    CHECK(std::equal(out.begin() + columns, out.end(), out.begin()));
    const int32_t last = columns - 1;
    Array<float> column(shape.depth);
    LookUp({weights}, &last, 1, column.data(), pool);
  }
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  CHECK(ThisMachine().kernels != nullptr);
  ThreadPool pool(3);
  SumsAreExact(pool);
  HeadersAndSizesAreChecked();
  AnyPanelsAreSafeToRead(pool);
  std::printf("ok: 4-bit weights on %s\n", ThisMachine().kernels->name);
}
