#include "gemm/onednn_primitive.h"

#include <dlfcn.h>

#include <array>
#include <cstring>

#include "base/scratch.h"

#if DNNL_CPU_RUNTIME != DNNL_RUNTIME_OMP && DNNL_CPU_RUNTIME != DNNL_RUNTIME_SEQ
#error "jaxint8 needs an OpenMP or a sequential build of oneDNN"
#endif

namespace jaxint8::onednn {
namespace {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;

struct OpenMp {
  explicit OpenMp(void* scope)
      : count(reinterpret_cast<int (*)()>(dlsym(scope, "omp_get_max_threads"))),
        set_count(reinterpret_cast<void (*)(int)>(dlsym(scope, "omp_set_num_threads"))) {}

  int (*const count)();
  void (*const set_count)(int);
};

// oneDNN uses the runtime that it was linked with, which need not be our compiler's, unless the
// process had already put another in front.
const std::array<OpenMp, 2>& Runtimes() {
  static const std::array<OpenMp, 2> runtimes = [] {
    Dl_info library{};
    dladdr(reinterpret_cast<void*>(dnnl_version), &library);
    return std::array{OpenMp(dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD)),
                      OpenMp(RTLD_DEFAULT)};
  }();
  return runtimes;
}

// Keeps oneDNN on this thread. The count is restored, as the thread may be the user's own.
class OneThread {
 public:
  OneThread() {
    for (int i = 0; i < 2; ++i) {
      before_[i] = Runtimes()[i].count ? Runtimes()[i].count() : 1;
      if (before_[i] != 1) Runtimes()[i].set_count(1);
    }
  }

  ~OneThread() {
    for (int i = 0; i < 2; ++i) {
      if (before_[i] != 1) Runtimes()[i].set_count(before_[i]);
    }
  }

 private:
  int before_[2];
};

const dnnl::engine& Engine() {
  // Never destroyed: XLA's threads may outlive static destructors.
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

}  // namespace

Primitive::Primitive(const Int8Tile& tile, const Band* band) {
  const OneThread one_thread;
  const int64_t m = tile.rows, k = tile.depth, n = tile.columns;
  dnnl::primitive_attr attributes;
  // The only mode in which two threads may run one primitive.
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  dnnl::primitive_desc description;
  if (band) {
    const BandAxis &y = band->lines, &x = band->blocks;
    codes = Desc({1, band->block, y.size, x.size}, Type::u8, Tag::nhwc);
    weights = Desc({n, band->block, y.taps, x.taps}, Type::s8,
                   tile.panel_width == kMatmulPanel ? Tag::OhwI64o4i : Tag::OIhw2i8o4i);
    sums = Desc({1, n, y.outputs, x.outputs}, Type::s32, Tag::nhwc);
    description = dnnl::convolution_forward::primitive_desc(
        Engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct, codes,
        weights, sums, {y.stride, x.stride}, {y.before, x.before}, {y.after, x.after}, attributes,
        /*allow_empty=*/true);
  } else if (tile.panel_width == kMatmulPanel) {
    codes = Desc({m, k}, Type::u8, Tag::ab);
    weights = Desc({k, n}, Type::s8, Tag::BA16a64b4a);
    sums = Desc({m, n}, Type::s32, Tag::ab);
    description = dnnl::matmul::primitive_desc(Engine(), codes, weights, sums, attributes);
  } else {
    codes = Desc({1, k, 1, m}, Type::u8, Tag::nhwc);
    weights =
        Desc({n, k, 1, 1}, Type::s8, tile.panel_width == 16 ? Tag::OIhw4i16o4i : Tag::OIhw2i8o4i);
    sums = Desc({1, n, 1, m}, Type::s32, Tag::nhwc);
    description = dnnl::convolution_forward::primitive_desc(
        Engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct, codes,
        weights, sums, {1, 1}, {0, 0}, {0, 0}, attributes);
  }
  if (!description || std::strstr(description.impl_info_str(), "ref")) return;
  implementation = description.impl_info_str();
  scratchpad = description.scratchpad_desc();
  primitive = dnnl::primitive(description);
}

BoundPrimitive::BoundPrimitive(const Primitive& primitive)
    : primitive_(primitive.primitive),
      stream_(Engine()),
      codes_(primitive.codes, Engine(), nullptr),
      weights_(primitive.weights, Engine(), nullptr),
      sums_(primitive.sums, Engine(), nullptr),
      scratchpad_(primitive.scratchpad, Engine(), nullptr),
      scratchpad_bytes_(primitive.scratchpad.get_size()) {}

void BoundPrimitive::Run(const Int8Tile& tile) {
  const OneThread one_thread;
  const ScratchBlock scratch(scratchpad_bytes_);
  codes_.set_data_handle(const_cast<uint8_t*>(tile.codes));
  weights_.set_data_handle(const_cast<int8_t*>(tile.weights));
  sums_.set_data_handle(tile.sums);
  if (scratchpad_bytes_) scratchpad_.set_data_handle(scratch.data());
  const dnnl_exec_arg_t arguments[] = {{DNNL_ARG_SRC, codes_.get()},
                                       {DNNL_ARG_WEIGHTS, weights_.get()},
                                       {DNNL_ARG_DST, sums_.get()},
                                       {DNNL_ARG_SCRATCHPAD, scratchpad_.get()}};
  // The C call, because the C++ one builds a hash map of the arguments first.
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(primitive_.get(), stream_.get(), scratchpad_bytes_ ? 4 : 3, arguments),
      "oneDNN could not run a tile");
}

}  // namespace jaxint8::onednn
