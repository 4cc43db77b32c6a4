// Blocked attention with an online softmax, over ragged sequences or a paged pool.
//
// Queries lie along the lanes, and keys are broadcast. So keys may sit in any slots, the softmax
// needs no sum across lanes, and the query heads that share a KV head read it once. Key blocks
// start at fixed positions: a query's result is the same however its sequence was cut into chunks.
// For that reason, too, decoding sequences can go through the blocks that they share as one tile of queries.
#include <omp.h>

#include "api.h"
#include "functions.h"
#include "prefixes.h"
#include "product.h"

namespace {

constexpr int kKeyBlock = 96;
constexpr int kTileQueries = kMaxVectors * kLanes;
constexpr int kMaxTiles = 16;  // that share one gathering of a key block
constexpr int kFetchAhead = 32;  // rows
constexpr float kMasked = -1e30f;

struct Problem {
  const void *q, *k, *v;
  void* out;
  const int32_t *query_bounds, *key_bounds, *slots;
  int64_t q_stride, kv_stride, kv_head_stride, heads, kv_heads, dim;
  bool causal;
  float scale;
  float* carried = nullptr;  // [token][head][dim + 2]: a softmax's state, between two tasks
};

// Rows count (token, head within the group) pairs of one sequence, or of all that share a stretch of keys.
struct Task {
  int64_t sequence, kv_head, first_row, rows, first_key;
  const Stretch* shared = nullptr;
};

// Up to kTileQueries rows, and the state of their softmax.
struct Tile {
  Words* queries;  // [dim in words][vectors]
  Floats* sums;    // [dim][vectors]
  Floats peak[kMaxVectors], total[kMaxVectors], last_key[kMaxVectors];  // the peak is scaled, for base 2
  int64_t rows, seen_by_all, seen_by_any;  // the last two count keys
};

// A block's keys and values, next to each other and in the type of the arithmetic.
struct Block {
  Word* keys;    // [key][stride]
  Word* values;  // [key in words][stride]
  int64_t start, count, stride;
};

template <class T, class Stored>
void gather(const Problem& p, const Task& task, const Block& block, int64_t num_keys) {
  const int64_t first = p.key_bounds[task.sequence] + block.start, dim = p.dim;
  const Stored* k = static_cast<const Stored*>(p.k) + task.kv_head * p.kv_head_stride;
  const Stored* v = static_cast<const Stored*>(p.v) + task.kv_head * p.kv_head_stride;
  auto offset = [&](int64_t i) { return (p.slots ? p.slots[first + i] : first + i) * p.kv_stride; };
  auto fetch = [&](int64_t i) {
    if (block.start + i < num_keys) prefetch(k + offset(i), dim * sizeof *k), prefetch(v + offset(i), dim * sizeof *v);
  };
  for (int64_t i = 0; i < kFetchAhead && block.start == task.first_key; ++i) fetch(i);
  for (int64_t i = 0; i < block.count; ++i) {
    fetch(i + kFetchAhead);
    const int64_t at = offset(i);
    Word* values = block.values + i / kPerWord<T> * block.stride;
    T* keys = reinterpret_cast<T*>(block.keys + i * block.stride / kPerWord<T>);
    for (int64_t d = 0; d < dim; d += kLanes) {
      const Floats key = load(k + at + d, dim - d), value = load(v + at + d, dim - d);
      store(keys + d, key);
      if (kPerWord<T> == 1) write(values + d, value);
      else write(values + d, i % 2 ? read<Words>(values + d) | (Words)value : (Words)value >> 16);
    }
  }
}

template <class T, int Vectors>
void attend(const Problem& p, Tile& tile, const Block& block, Floats* scores) {
  const int64_t keys = std::min(block.count, tile.seen_by_any - block.start), steps = ceil_div(keys, kPerWord<T>);
  multiply<T, T, Vectors>({block.keys, block.stride / kPerWord<T>, 1, tile.queries, scores, p.dim / kPerWord<T>}, keys);

  for (int64_t key = std::max<int64_t>(0, tile.seen_by_all - block.start); key < steps * kPerWord<T>; ++key)
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Floats& score = scores[key * Vectors + v];
      score = splat(block.start + key) > tile.last_key[v] ? splat(kMasked) : score;
    }

  const Floats factor = splat(p.scale * kLog2e);
  Floats peak[Vectors], decay[Vectors], total[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) peak[v] = splat(kMasked);
  for (int64_t key = 0; key < keys; ++key)
    UNROLL for (int v = 0; v < Vectors; ++v) peak[v] = max(peak[v], scores[key * Vectors + v]);
  UNROLL for (int v = 0; v < Vectors; ++v) {
    peak[v] = max(tile.peak[v], peak[v] * factor);
    decay[v] = exp2(tile.peak[v] - peak[v]);
    total[v] = tile.total[v] * decay[v];
    tile.peak[v] = peak[v];
  }

  // The weights take the place of the scores.
  Words* weights = reinterpret_cast<Words*>(scores);
  for (int64_t step = 0; step < steps; ++step)
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Floats weight[kPerWord<T>];
      UNROLL for (int i = 0; i < kPerWord<T>; ++i) {
        weight[i] = exp2_for<T>(fma(scores[(step * kPerWord<T> + i) * Vectors + v], factor, -peak[v]));
        total[v] += weight[i];
      }
      if constexpr (kPerWord<T> == 1) weights[step * Vectors + v] = (Words)weight[0];
      else weights[step * Vectors + v] = make_pairs(weight[0], weight[1]);
    }
  UNROLL for (int v = 0; v < Vectors; ++v) tile.total[v] = total[v];

  multiply<T, T, Vectors>({block.values, 1, block.stride, weights, tile.sums, steps, block.start ? decay : nullptr}, p.dim);
}

template <class T, class Stored>
void run_task(const Problem& p, const Task& task) {
  [[maybe_unused]] const FlushDenormals guard{};
  const int64_t group = p.heads / p.kv_heads, dim = p.dim, stride = ceil_div(dim, kLanes) * kLanes;
  const int64_t first_token = p.query_bounds[task.sequence], tokens = p.query_bounds[task.sequence + 1] - first_token;
  const int64_t num_keys = p.key_bounds[task.sequence + 1] - p.key_bounds[task.sequence];
  auto keys_seen = [&](int64_t row) {
    return task.shared ? task.shared->stop : p.causal ? num_keys - tokens + row / group + 1 : num_keys;
  };
  auto token = [&](int64_t row) {
    return task.shared ? p.query_bounds[task.shared->sequences[row / group]] : first_token + row / group;
  };
  auto head = [&](int64_t row) { return task.kv_head * group + row % group; };
  auto offset = [&](int64_t row, int64_t token_stride) { return token(row) * token_stride + head(row) * dim; };
  // Calls `move` with each number of a tile's softmax, and its place between tasks.
  auto each_carried = [&](Tile& tile, int64_t first, auto move) {
    const int64_t lanes = ceil_div(tile.rows, kLanes) * kLanes;
    for (int64_t row = 0; row < tile.rows; ++row) {
      float* state = p.carried + (token(first + row) * p.heads + head(first + row)) * (dim + 2);
      for (int64_t d = 0; d < dim; ++d) move(reinterpret_cast<float*>(tile.sums)[d * lanes + row], state[d]);
      move(reinterpret_cast<float*>(tile.peak)[row], state[dim]);
      move(reinterpret_cast<float*>(tile.total)[row], state[dim + 1]);
    }
  };

  const int64_t block_vectors = kKeyBlock * stride / kLanes, tile_vectors = dim * kMaxVectors;
  Floats* scores = scratch(kKeyBlock * kMaxVectors + 2 * block_vectors + 2 * kMaxTiles * tile_vectors);
  Floats* gathered = scores + kKeyBlock * kMaxVectors;
  Block block{reinterpret_cast<Word*>(gathered), reinterpret_cast<Word*>(gathered + block_vectors), task.first_key, 0, stride};

  Tile tiles[kMaxTiles];
  const int64_t num_tiles = ceil_div(task.rows, kTileQueries);
  for (int64_t t = 0; t < num_tiles; ++t) {
    Tile& tile = tiles[t];
    const int64_t first = task.first_row + t * kTileQueries;
    tile.rows = std::min<int64_t>(kTileQueries, task.rows - t * kTileQueries);
    tile.sums = gathered + 2 * block_vectors + 2 * t * tile_vectors;
    tile.queries = reinterpret_cast<Words*>(tile.sums + tile_vectors);
    tile.seen_by_all = keys_seen(first), tile.seen_by_any = keys_seen(first + tile.rows - 1);
    const int64_t vectors = ceil_div(tile.rows, kLanes);
    std::fill_n(tile.queries, dim / kPerWord<T> * vectors, Words{});
    for (int v = 0; v < vectors; ++v) tile.peak[v] = splat(kMasked), tile.total[v] = tile.last_key[v] = Floats{};
    for (int64_t row = 0; row < tile.rows; ++row) {
      if (!task.shared && first + row + kFetchAhead < tokens * group)
        prefetch(static_cast<const T*>(p.q) + offset(first + row + kFetchAhead, p.q_stride), dim * sizeof(T));
      const Word* query = reinterpret_cast<const Word*>(static_cast<const T*>(p.q) + offset(first + row, p.q_stride));
      Word* column = reinterpret_cast<Word*>(tile.queries) + row;
      for (int64_t word = 0; word < dim / kPerWord<T>; ++word) column[word * vectors * kLanes] = query[word];
      tile.last_key[row / kLanes][row % kLanes] = keys_seen(first + row) - 1;
    }
    if (task.first_key) {
      std::fill_n(tile.sums, dim * vectors, Floats{});
      each_carried(tile, first, [](float& own, float& kept) { own = kept; });
    }
  }

  constexpr decltype(&attend<T, 1>) kByVectors[] = {attend<T, 1>, attend<T, 2>, attend<T, 3>, attend<T, 4>};
  for (const int64_t end = tiles[num_tiles - 1].seen_by_any; block.start < end; block.start += kKeyBlock) {
    block.count = std::min<int64_t>(kKeyBlock, end - block.start);
    gather<T, Stored>(p, task, block, end);
    for (Tile* tile = tiles; tile < tiles + num_tiles; ++tile)
      if (block.start < tile->seen_by_any) kByVectors[(tile->rows - 1) / kLanes](p, *tile, block, scores);
  }

  for (int64_t t = 0; t < num_tiles; ++t) {
    Tile& tile = tiles[t];
    if (task.shared) {
      each_carried(tile, task.first_row + t * kTileQueries, [](float& own, float& kept) { kept = own; });
      continue;
    }
    const int64_t vectors = ceil_div(tile.rows, kLanes);
    auto out = [&](int64_t row) { return static_cast<T*>(p.out) + offset(task.first_row + t * kTileQueries + row, p.heads * dim); };
    for (int64_t row = 0; row < tile.rows; ++row) prefetch(out(row), dim * sizeof(T));
    for (int v = 0; v < vectors; ++v) {
      const Floats inverse = 1.f / tile.total[v];
      for (int64_t d = 0; d < dim; ++d) tile.sums[d * vectors + v] *= inverse;
    }
    float* result = reinterpret_cast<float*>(gathered);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float* column = reinterpret_cast<const float*>(tile.sums) + row;
      for (int64_t d = 0; d < dim; ++d) result[d] = column[d * vectors * kLanes];
      convert(result, out(row), dim);
    }
  }
}

std::vector<Task> split_into_tasks(const Problem& p, int64_t sequences, const SharedPrefixes& prefixes) {
  const int64_t group = p.heads / p.kv_heads, all_tiles = p.query_bounds[sequences] * p.heads / kTileQueries;
  // Large tasks gather less often, but every thread should get several.
  const int64_t task_rows = kTileQueries * std::clamp<int64_t>(all_tiles / (4 * omp_get_max_threads()), 1, kMaxTiles);
  std::vector<Task> tasks;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    if (p.key_bounds[sequence] == p.key_bounds[sequence + 1]) continue;
    const int64_t rows = (p.query_bounds[sequence + 1] - p.query_bounds[sequence]) * group;
    for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head)
      for (int64_t part = ceil_div(rows, task_rows) - 1; part >= 0; --part)  // later rows see more keys
        tasks.push_back({sequence, kv_head, part * task_rows, std::min(task_rows, rows - part * task_rows), prefixes.length[sequence]});
  }
  return tasks;
}

std::vector<Task> split_into_tasks(const Problem& p, const std::vector<Stretch>& stretches) {
  std::vector<Task> tasks;
  for (const Stretch& stretch : stretches) {
    const int64_t rows = stretch.sequences.size() * (p.heads / p.kv_heads);
    for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head)
      for (int64_t first = 0; first < rows; first += kTileQueries)
        tasks.push_back({stretch.sequences[0], kv_head, first, std::min<int64_t>(kTileQueries, rows - first), stretch.start, &stretch});
  }
  return tasks;
}

}  // namespace

void attention(const void* q, int64_t q_stride, int64_t q_is_bf16, const void* k, const void* v, int64_t kv_stride,
               int64_t kv_head_stride, int64_t kv_is_bf16, void* out, const int32_t* query_bounds,
               const int32_t* key_bounds, const int32_t* slots, int64_t sequences, int64_t heads, int64_t kv_heads,
               int64_t dim, int64_t causal, float scale) {
  Problem p{q, k, v, out, query_bounds, key_bounds, slots,
            q_stride, kv_stride, kv_head_stride, heads, kv_heads, dim, causal != 0, scale};
  auto run = kv_is_bf16 ? run_task<float, bf16> : run_task<float, float>;
  if constexpr (kHasBf16)
    if (q_is_bf16) run = run_task<bf16, bf16>;
  const int64_t row_bytes = heads * dim * (q_is_bf16 ? 2 : 4);
  for (int64_t i = 0; i < sequences; ++i)
    if (key_bounds[i] == key_bounds[i + 1])
      std::memset(static_cast<char*>(out) + query_bounds[i] * row_bytes, 0, (query_bounds[i + 1] - query_bounds[i]) * row_bytes);
  auto run_all = [&](const std::vector<Task>& tasks) {
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < tasks.size(); ++i) run(p, tasks[i]);
  };
  const SharedPrefixes prefixes(query_bounds, key_bounds, slots, sequences, kKeyBlock);
  thread_local std::vector<float> carried;
  if (!prefixes.levels.empty()) {
    carried.resize(std::max<size_t>(carried.size(), query_bounds[sequences] * heads * (dim + 2)));
    p.carried = carried.data();
  }
  for (const std::vector<Stretch>& level : prefixes.levels) run_all(split_into_tasks(p, level));
  run_all(split_into_tasks(p, sequences, prefixes));
}
