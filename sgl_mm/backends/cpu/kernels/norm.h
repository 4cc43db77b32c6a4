// One row of a norm, for the kernel of that name and for a linear that takes the norm in.
#pragma once

#include <cmath>

#include "simd.h"

template <class Out>
void norm_row(const float* x, const float* weight, const float* bias, Out* out, int64_t width, float eps) {
  float mean = 0;
  if (bias) {
    Floats total = {};
    for (int64_t i = 0; i < width; i += kLanes) total += load(x + i, width - i);
    mean = sum(total) / width;
  }
  Floats squares = {};
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) squares = fma(load(x + i) - mean, load(x + i) - mean, squares);
  for (; i < width; ++i) squares[0] += (x[i] - mean) * (x[i] - mean);
  const float inverse = 1.f / std::sqrt(sum(squares) / width + eps);
  for (i = 0; i < width; i += kLanes) {
    const Floats y = (load(x + i, width - i) - mean) * inverse * load(weight + i, width - i);
    store(out + i, bias ? y + load(bias + i, width - i) : y, width - i);
  }
}
