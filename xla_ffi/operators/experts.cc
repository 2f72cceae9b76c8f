#include "operators/experts.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "base/pages.h"

namespace jaxint8 {
namespace {

constexpr int64_t kColumnStep = 64;  // Every layout starts a panel there.
constexpr int64_t kPiecesPerThread = 6;
// Reading the weights takes as long as multiplying this many rows.
constexpr int64_t kReadingInRows = 8;
constexpr int64_t kFewestRows = 48;  // Each cut between rows costs another pass over the weights.

// The rows that chose one expert. `first` is an index into the rows sorted by expert.
struct Group {
  Product product;
  int64_t first, rows;
};

struct Piece {
  const Product* product;
  int64_t first, rows, first_column, columns;
};

// Fills `order` with the numbers of the rows that have an expert, sorted by it.
std::vector<Group> SortByExpert(const int32_t* ids, int64_t count, const ExpertStack& experts,
                                int64_t* order) {
  const auto has_expert = [&](int64_t row) { return ids[row] >= 0 && ids[row] < experts.count; };
  std::vector<int64_t> next(experts.count + 1);
  for (int64_t row = 0; row < count; ++row) {
    if (has_expert(row)) ++next[ids[row] + int64_t{1}];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Group> groups;
  for (int64_t expert = 0; expert < experts.count; ++expert) {
    const int64_t rows = next[expert + 1] - next[expert];
    if (rows) groups.push_back({experts.product(expert), next[expert], rows});
  }
  for (int64_t row = 0; row < count; ++row) {
    if (has_expert(row)) order[next[ids[row]]++] = row;
  }
  return groups;
}

std::vector<Piece> CutIntoPieces(const std::vector<Group>& groups, int64_t columns, int threads) {
  int64_t cost = 0;
  for (const Group& group : groups) cost += group.rows + kReadingInRows;
  std::vector<Piece> pieces;
  for (const Group& group : groups) {
    const int64_t wanted =
        threads == 1 ? 1
                     : CeilDiv((group.rows + kReadingInRows) * threads * kPiecesPerThread, cost);
    const int64_t blocks = std::clamp<int64_t>(group.rows / kFewestRows, 1, wanted);
    const int64_t rows = CeilDiv(group.rows, blocks);
    const int64_t width = RoundUp(CeilDiv(columns, CeilDiv(wanted, blocks)), kColumnStep);
    for (int64_t row = 0; row < group.rows; row += rows) {
      for (int64_t column = 0; column < columns; column += width) {
        pieces.push_back({&group.product, group.first + row, std::min(rows, group.rows - row),
                          column, std::min(width, columns - column)});
      }
    }
  }
  return pieces;
}

Product SomeColumns(Product product, int64_t first, int64_t columns) {
  Weights& weights = product.weights;
  weights.columns = columns;
  weights.cold = true;  // Other experts come between two uses of one.
  if (product.bias) product.bias += first;
  if (weights.floats) {
    weights.floats += first * weights.depth;
  } else {
    weights.panels = weights.ColumnAt(first);
    weights.scales += first;
    weights.sums += first;
  }
  return product;
}

// Multiplies rows by one expert, on this thread. Row n goes to row places[n] of `out`.
void Multiply(const Rows& rows, const Product& product, const int64_t* places, float* out,
              int64_t stride, Backend backend) {
  Team alone;
  TiledProduct tiles(product, backend, rows.count, alone);
  tiles.Run(rows, [&](const Tile& tile) {
    const int64_t* const own = places + tile.first_row;
    float* const corner = out + tile.first_column;
    if (own[tile.rows - 1] - own[0] == tile.rows - 1) {
      return tiles.Finish(tile, corner + own[0] * stride, stride);
    }
    const float* const finished = tiles.Finish(tile);
    for (int64_t row = 0; row < tile.rows; ++row) {
      std::copy_n(finished + row * tile.stride, tile.columns, corner + own[row] * stride);
    }
  });
}

}  // namespace

void Experts(const Rows& rows, const int32_t* ids, const ExpertStack& experts, float* out,
             Backend backend, Pool& pool) {
  const int64_t columns = experts.columns;
  PreferHugePages(out, rows.count * columns * sizeof(float));
  for (int64_t row = 0; row < rows.count; ++row) {
    if (ids[row] < 0) std::fill_n(out + row * columns, columns, 0.0f);
    if (ids[row] >= experts.count) std::fill_n(out + row * columns, columns, NAN);
  }
  const Scratch<int64_t> order(rows.count);
  const std::vector<Group> groups = SortByExpert(ids, rows.count, experts, order.data());
  if (groups.empty()) return;

  const int64_t routed = groups.back().first + groups.back().rows, chosen = groups.size();
  const Scratch<const float*> addresses(routed);
  for (int64_t at = 0; at < routed; ++at) {
    addresses[at] = static_cast<const float*>(rows.data) + order[at] * rows.stride;
  }
  Rows sorted;
  sorted.addresses = addresses.data();

  ProductShape work{CeilDiv(routed, chosen), rows.stride, columns * chosen};
  work.format = groups[0].product.weights.format;
  Team team(pool, ChooseThreads(backend, work, pool.Threads()));
  const std::vector<Piece> pieces = CutIntoPieces(groups, columns, team.size());
  team.Run(pieces.size(), [&](int64_t task, int) {
    const Piece& piece = pieces[task];
    Multiply(sorted.Slice(piece.first, piece.rows),
             SomeColumns(*piece.product, piece.first_column, piece.columns), &order[piece.first],
             out + piece.first_column, columns, backend);
  });
}

}  // namespace jaxint8
