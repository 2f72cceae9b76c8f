// Stands in for onednn.cc where the library is not available.
#include "base/require.h"
#include "gemm/onednn.h"

namespace jaxint8::onednn {

std::string Version() { return ""; }

IsaLimit AllowedIsa() { return IsaLimit::kNone; }

const std::optional<Route>& FindRoute() {
  static const std::optional<Route> none;
  return none;
}

bool Takes(const Int8Tile&, const Band&) { return false; }

std::string Prepare(const Int8Tile&, const Band*) { return ""; }

void Run(const Int8Tile&, const Band*) { Reject("this build has no oneDNN"); }

CacheCounts CountPrimitives() { return {0, 0}; }

}  // namespace jaxint8::onednn
