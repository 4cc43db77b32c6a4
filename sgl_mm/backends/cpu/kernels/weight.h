// A linear layer's weight, packed into panels. One layout serves every batch size.
#pragma once

#include "api.h"
#include "functions.h"
#include "product.h"

// A panel is kPanel outputs, stored [step][output] as words, so that it is read front to back.
// A gated panel holds the gate in its first half, and what that multiplies in its second.
constexpr int kPanel = kMaxVectors * kLanes;

// What a panel needs beside its words.
struct PanelTerms {
  Floats bias[kMaxVectors];
  Floats scale[kMaxVectors];  // these two are for 8-bit weights: see RowScale
  Words excess[kMaxVectors];
};

// A 4-bit code. It stands for code * scale + offset, with the terms of its output and of its input's group.
struct Nibble;
template <>
inline constexpr int kPerWord<Nibble> = 8;

struct GroupTerms {
  Floats scale[kMaxVectors], offset[kMaxVectors];
};

struct Weight {
  Words* panels;
  PanelTerms* terms;
  int64_t inputs, outputs;
  int64_t depth;        // the inputs, padded with zeros to whole words, or to whole rotations
  int64_t value_bytes;  // 4, 2 or 1: float, bf16 or Byte; 0 for Nibble
  int64_t gated;
  Activation activation;
  float scale;
  int64_t num_groups;  // with nibbles

  int64_t panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
  int64_t num_panels() const { return ceil_div(outputs, panel_outputs()); }
  bool has_nibbles() const { return value_bytes == 0; }
  int64_t per_word() const { return has_nibbles() ? kPerWord<Nibble> : sizeof(Word) / value_bytes; }
  int64_t steps() const { return depth / per_word(); }
  Words* panel(int64_t index) const { return panels + index * steps() * kMaxVectors; }

  // The matrix's row at a place in a panel, or -1 past the last output.
  int64_t row_at(int64_t panel, int64_t place) const {
    const int64_t output = panel * panel_outputs() + place % panel_outputs();
    return output < outputs ? place / panel_outputs() * outputs + output : -1;
  }

  // With nibbles, `terms` is followed by each panel's groups, and they by the group of each input.
  GroupTerms* group_terms(int64_t panel) const { return reinterpret_cast<GroupTerms*>(terms + num_panels()) + panel * num_groups; }
  int32_t* groups() const { return reinterpret_cast<int32_t*>(group_terms(num_panels())); }
};
