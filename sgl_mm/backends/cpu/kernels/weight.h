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

struct Weight {
  Words* panels;
  PanelTerms* terms;
  int64_t inputs, outputs;
  int64_t depth;        // the inputs, padded with zeros to whole words, or to whole rotations
  int64_t value_bytes;  // 4, 2 or 1: float, bf16 or Byte
  int64_t gated;
  Activation activation;
  float scale;

  int64_t panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
  int64_t num_panels() const { return ceil_div(outputs, panel_outputs()); }
  Words* panel(int64_t index) const { return panels + index * (depth * value_bytes / sizeof(Word)) * kMaxVectors; }
};
