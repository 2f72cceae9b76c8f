// The handler that updates any KV caches and then computes attention.
// jaxint8/_fusion/attention_call.py writes its description, a list of int32.
//
// It begins with the list of caches, which are the first operands and, in place, the results after
// the first. Each is a list of writes: whether it drops, its target's runs, its source, and a list
// of indices, each with its wrap, highest value and stride.
//
// Then come the scale, cap and fill as bits, whether the fill adds, `zeroes_masked`,
// `rounded_from`, `reads_a_cache`, the runs of the result, and the queries, keys and values. The
// rest are terms: a kind, one number that goes with it, and its tensors.
#include "operators/attention.h"

#include "base/profile.h"
#include "handlers/attention_reader.h"
#include "handlers/handlers.h"
#include "operators/attention_write.h"

namespace jaxint8 {
namespace {

using Type = ffi::DataType;
enum Term : int32_t { kBias, kBiasAfterMask, kMask, kComparison, kQueryTerm };
constexpr float QueryNumbers::* kQueryTerms[] = {&QueryNumbers::scale, &QueryNumbers::cap,
                                                 &QueryNumbers::sink, &QueryNumbers::gain};

CacheWrite ReadWrite(Call& call, Numbers& description, const ffi::AnyBuffer& cache) {
  CacheWrite write;
  TensorReader reader(call, description, write.sizes);
  write.drops = description.Int();
  TensorReader::Found target = reader.FindIn(cache, "new entries", {});
  const TensorReader::Found source = reader.Find("new entries", {});
  // Stored positions are copied as the bits of float32 are.
  Require(target.type == Type::S32 ? source.type == Type::S32
                                   : reader.IsFloat(target.type) && reader.IsFloat(source.type),
          "the new entries have the wrong type");
  write.source = source.tensor, write.target = target.tensor;
  for (int64_t count = description.Count(); count > 0; --count) {
    const int64_t wrap = description.Int(), highest = description.Int(), stride = reader.Long();
    reader.Spend(target.room, highest, stride, "new entries");
    write.indices.push_back(
        {reader.Counted("indices", {kWrittenRows, kWrittenColumns}), wrap, highest, stride});
  }
  return write;
}

void UpdateCaches(Call& call, Numbers& description) {
  const int64_t caches = description.Count();
  for (int64_t result = 1; result <= caches; ++result) {
    const ffi::AnyBuffer cache = call.Result(result);
    Require(call.Next("cache").untyped_data() == cache.untyped_data(),
            "a cache must be aliased to its result");
  }
  for (int64_t result = 1; result <= caches; ++result) {
    for (int64_t writes = description.Count(); writes > 0; --writes) {
      Write(ReadWrite(call, description, call.Result(result)));
    }
  }
}

void AddTerm(Numbers& description, TensorReader& reader, Attention& a) {
  const int32_t term = description.Int();
  if (term == kBias || term == kBiasAfterMask) {
    const float factor = description.Float();
    a.biases.push_back({reader.Typed<float>("biases", Type::F32, {kDepthAxis, kValueAxis}), factor,
                        term == kBiasAfterMask});
  } else if (term == kMask) {
    const bool wanted = description.Int();
    a.masks.push_back(
        {reader.Typed<uint8_t>("masks", Type::PRED, {kDepthAxis, kValueAxis}), wanted});
  } else if (term == kComparison) {
    const int32_t relations = description.Int();
    const auto side = [&](Axis other) {
      return reader.Counted("positions", {other, kDepthAxis, kValueAxis});
    };
    a.comparisons.push_back({side(kKeyAxis), side(kQueryAxis), relations});
  } else {
    const size_t which = description.Int();
    Require(term == kQueryTerm && which < std::size(kQueryTerms), "unknown term ", term);
    a.query_terms.push_back(
        {reader.Floats("factors", {kKeyAxis, kDepthAxis, kValueAxis}), kQueryTerms[which]});
  }
}

void HandleAttention(Call& call, ffi::Span<const int32_t> numbers) {
  Stopwatch stopwatch;
  Numbers description(numbers.begin(), numbers.end());
  UpdateCaches(call, description);
  Attention a;
  a.scoring = {description.Float(), description.Float(), description.Float(), !!description.Int(),
               !!description.Int()};
  a.rounded_from = description.Int();
  a.reads_a_cache = description.Int();
  TensorReader reader(call, description, a.sizes);
  const TensorReader::Found out = reader.FindIn(call.Result(0), "results", {kKeyAxis, kDepthAxis});
  Require(reader.IsFloat(out.type), "the results have the wrong type");
  a.out = out.tensor;
  a.queries = reader.Floats("queries", {kKeyAxis, kValueAxis});
  a.keys = reader.Floats("keys", {kQueryAxis, kValueAxis});
  a.values = reader.Floats("values", {kQueryAxis, kDepthAxis});
  while (!description.empty()) AddTerm(description, reader, a);
  size_t results = 1;
  for (int axis = 0; axis < kMostAxes; ++axis) {
    if (axis != kKeyAxis && axis != kDepthAxis) results *= a.sizes[axis];
  }
  Require(results == call.Result(0).element_count(), "the result of attention lacks an axis");
  Attend(a, call);
  AddToProfile("attention", stopwatch.Lap());
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxInt8Attention,
                              (Guarded<HandleAttention, ffi::Span<const int32_t>>),
                              BindCall().Attr<ffi::Span<const int32_t>>("description"));

}  // namespace jaxint8
