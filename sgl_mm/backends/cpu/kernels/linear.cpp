// The linear layer, over weights that are packed into panels. One layout serves every batch size.
#include <omp.h>

#include "api.h"
#include "functions.h"
#include "product.h"

// A panel is kPanel outputs, stored [step][output] as words, so that it is read front to back.
// A gated panel holds the gate in its first half, and what that multiplies in its second.
constexpr int kPanel = kMaxVectors * kLanes;

struct Weight {
  const Words* panels;
  const Floats* bias;  // in the panels' order
  int64_t inputs;      // even
  int64_t outputs;
  int64_t is_bf16, gated;
  Activation activation;
  float scale;
};

namespace {

constexpr int kRows = kTileRows<kMaxVectors>;
constexpr int kFewRows = kRegisters / 8;   // these leave registers for widening the weights
constexpr int kBlockSteps = 128;           // of a panel: stays in L1 while the rows pass
constexpr int kRowBlockBytes = 320 << 10;  // of x: stays in L2 while the panels pass
constexpr int kMaxBlockRows = 192;
constexpr int kStepBytes = kMaxVectors * sizeof(Words);

const Floats kWhole[kMaxVectors] = {splat(1.f), splat(1.f), splat(1.f), splat(1.f)};

struct Output {
  void* data;
  bool is_bf16;
  const float *residual, *update;
};

template <class A, class B>
void multiply_panel(const Weight& w, const A* x, int64_t rows, const Words* panel, Floats* sums, Words* widened) {
  constexpr int kParts = kPerWord<B> / kPerWord<A>;
  const int64_t steps = w.inputs / kPerWord<B>, tiles = ceil_div(rows, kRows);
  const int64_t block = ceil_div(steps, ceil_div(steps, kBlockSteps / kParts));
  for (int64_t start = 0; start < steps; start += block) {
    const int64_t count = std::min(block, steps - start);
    const Words* b = panel + start * kMaxVectors;
    Product p{reinterpret_cast<const Word*>(x) + start * kParts, w.inputs / kPerWord<A>, 1, b, sums, count, start ? kWhole : nullptr};
    // The tiles of this block share the fetching of the next.
    p.upcoming = reinterpret_cast<const char*>(b + count * kMaxVectors);
    p.upcoming_stride = ceil_div(kStepBytes, tiles);
    if (kParts == 1 || rows <= kFewRows) {
      multiply<A, B, kMaxVectors, true, kParts == 1 ? kRows : kFewRows>(p, rows);
      continue;
    }
    // Many rows: widen the block once instead of once per tile.
    for (int64_t step = 0; step < count; ++step)
      UNROLL for (int v = 0; v < kMaxVectors; ++v) {
        widened[(2 * step) * kMaxVectors + v] = (Words)first_of_pairs(b[step * kMaxVectors + v]);
        widened[(2 * step + 1) * kMaxVectors + v] = (Words)second_of_pairs(b[step * kMaxVectors + v]);
      }
    p.b = widened, p.steps *= 2, p.upcoming_stride = ceil_div(p.upcoming_stride, 2);
    multiply<A, A, kMaxVectors, true>(p, rows);
  }
}

void finish_panel(const Weight& w, const Floats* sums, int64_t first_row, int64_t rows, int64_t panel, Output out) {
  const int vectors = w.gated ? kMaxVectors / 2 : kMaxVectors;
  const int64_t outputs = w.outputs, first_column = panel * vectors * kLanes;
  const Floats* bias = w.bias + panel * kMaxVectors;
  const float scale = w.scale;
  with_activation(w.activation, [=](auto activate) {
    with_type(out.is_bf16, [=](auto type) {
      for (int64_t row = 0; row < rows; ++row)
        for (int64_t v = 0, column = first_column; v < vectors && column < outputs; ++v, column += kLanes) {
          const Floats* cell = sums + row * kMaxVectors + v;
          const int64_t at = (first_row + row) * outputs + column;
          auto half = [&](int index) {
            const Floats sum = cell[index * vectors] + bias[v + index * vectors];
            const int64_t start = ((first_row + row) * (kMaxVectors / vectors) + index) * outputs;
            return out.update ? sum + load(out.update + start + column, outputs - column) : sum;
          };
          Floats y = activate(half(0)) * scale;
          if (vectors < kMaxVectors) y *= half(1);
          if (out.residual) y += load(out.residual + at, outputs - column);
          store(static_cast<decltype(type)*>(out.data) + at, y, outputs - column);
        }
    });
  });
}

template <class A, class B>
void run(const Weight& w, const A* x, int64_t rows, Output out) {
  const int64_t panels = ceil_div(w.outputs, w.gated ? kPanel / 2 : kPanel);
  const int64_t panel_vectors = w.inputs / kPerWord<B> * kMaxVectors;
  const int64_t most_rows = std::clamp<int64_t>(kRowBlockBytes / (w.inputs * sizeof(A)), 48, kMaxBlockRows);
  const int64_t block_rows = ceil_div(ceil_div(rows, ceil_div(rows, most_rows)), kRows) * kRows;
  const int64_t tasks = ceil_div(rows, block_rows) * panels;
#pragma omp parallel
  {
    Floats* sums = scratch((block_rows + kBlockSteps) * kMaxVectors);
    Words* widened = reinterpret_cast<Words*>(sums + block_rows * kMaxVectors);
    // Guided: long runs of neighbouring panels, yet a thread that was preempted holds up little.
#pragma omp for schedule(guided) nowait
    for (int64_t task = 0; task < tasks; ++task) {
      const int64_t first = task / panels * block_rows, count = std::min(block_rows, rows - first);
      const int64_t panel = task % panels;
      multiply_panel<A, B>(w, x + first * w.inputs, count, w.panels + panel * panel_vectors, sums, widened);
      finish_panel(w, sums, first, count, panel, out);
    }
  }
}

}  // namespace

int64_t panel_width() { return kPanel; }

void linear(const Weight* w, const void* x, int64_t x_is_bf16, int64_t rows, void* out, int64_t out_is_bf16,
            const float* residual, const float* update) {
  if (rows == 0) return;
  const Output output{out, out_is_bf16 != 0, residual, update};
  if constexpr (kHasBf16)
    if (x_is_bf16) return run<bf16, bf16>(*w, static_cast<const bf16*>(x), rows, output);
  with_type(w->is_bf16, [&](auto type) { run<float, decltype(type)>(*w, static_cast<const float*>(x), rows, output); });
}
