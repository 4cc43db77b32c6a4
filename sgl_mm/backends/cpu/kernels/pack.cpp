// Fills a weight's panels, straight from the checkpoint's rows.
#include "rounding.h"
#include "weight.h"

namespace {

// Leaves one row of the matrix in `out`, in the weight's type. `values` is working memory.
template <class From>
RowScale pack_row(const Weight& w, const From* row, Floats* values, Word* out) {
  float* padded = reinterpret_cast<float*>(values);
  convert(row, padded, w.inputs);
  std::fill(padded + w.inputs, padded + w.depth, 0.f);
  if (w.value_bytes == 1) return round_weights(values, w.depth, reinterpret_cast<Byte*>(out));
  with_type(w.value_bytes == 2, [&](auto type) { convert(padded, reinterpret_cast<decltype(type)*>(out), w.depth); });
  return {};
}

template <class From>
void pack_panel(const Weight& w, const From* matrix, const float* bias, int64_t index) {
  const int64_t steps = w.steps(), row_vectors = ceil_div(w.depth, kLanes);
  Floats* values = scratch(row_vectors * (1 + kLanes));
  Word* rows = reinterpret_cast<Word*>(values + row_vectors);
  PanelTerms& terms = w.terms[index] = {};
  for (int v = 0; v < kMaxVectors; ++v) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t row = w.row_at(index, v * kLanes + lane);
      if (row < 0) {
        std::fill_n(rows + lane * steps, steps, 0);
        continue;
      }
      const RowScale packed = pack_row(w, matrix + row * w.inputs, values, rows + lane * steps);
      terms.bias[v][lane] = bias ? bias[row] : 0, terms.scale[v][lane] = packed.scale, terms.excess[v][lane] = packed.excess;
    }
    Words* panel = w.panel(index);
    for (int64_t step = 0; step < steps; ++step)
      panel[step * kMaxVectors + v] = from_lanes<Words>([=](int lane) -> uint32_t { return rows[lane * steps + step]; });
  }
}

void pack_nibble_panel(const Weight& w, const uint8_t* codes, const float* scales, const float* offsets, const float* bias,
                       int64_t index) {
  Word* words = reinterpret_cast<Word*>(w.panel(index));
  GroupTerms* groups = w.group_terms(index);
  PanelTerms& terms = w.terms[index] = {};
  std::fill_n(words, w.steps() * kPanel, 0);
  std::fill_n(groups, w.num_groups, GroupTerms{});
  for (int place = 0; place < kPanel; ++place) {
    const int64_t row = w.row_at(index, place), v = place / kLanes, lane = place % kLanes;
    if (row < 0) continue;
    terms.bias[v][lane] = bias ? bias[row] : 0;
    for (int64_t group = 0, at = row * w.num_groups; group < w.num_groups; ++group, ++at)
      groups[group].scale[v][lane] = scales[at], groups[group].offset[v][lane] = offsets[at];
    for (int64_t first = 0; first < w.inputs; first += kPerWord<Nibble>) {
      uint32_t word = 0;
      for (int64_t part = 0; part < std::min<int64_t>(kPerWord<Nibble>, w.inputs - first); ++part)
        word |= uint32_t(codes[row * w.inputs + first + part]) << 4 * part;
      words[first / kPerWord<Nibble> * kPanel + place] = word;
    }
  }
}

}  // namespace

void plan_weight(Weight* w, int64_t* panel_bytes, int64_t* term_bytes) {
  const int64_t unit = w->value_bytes == 1 ? kRotation : w->per_word();
  w->depth = ceil_div(w->inputs, unit) * unit;
  *panel_bytes = w->num_panels() * kPanel * w->steps() * sizeof(Word);
  *term_bytes = w->num_panels() * sizeof(PanelTerms);
  if (w->has_nibbles()) *term_bytes += w->num_panels() * w->num_groups * sizeof(GroupTerms) + w->depth * sizeof(int32_t);
}

void pack_weight(const Weight* w, const void* matrix, int64_t is_bf16, const float* bias) {
  with_type(is_bf16, [&](auto type) {
#pragma omp parallel for
    for (int64_t index = 0; index < w->num_panels(); ++index)
      pack_panel(*w, static_cast<const decltype(type)*>(matrix), bias, index);
  });
}

void pack_nibbles(const Weight* w, const uint8_t* codes, const float* scales, const float* offsets, const int32_t* groups,
                  const float* bias) {
  std::fill_n(std::copy_n(groups, w->inputs, w->groups()), w->depth - w->inputs, 0);
#pragma omp parallel for
  for (int64_t index = 0; index < w->num_panels(); ++index) pack_nibble_panel(*w, codes, scales, offsets, bias, index);
}
