// Rounds rows of weights and of activations to integers, with a scale for each row.
//
// Both first pass through the same Hadamard transform. It is orthogonal, so their product stays as it was,
// and it spreads an outlier over its neighbours, so that one value does not set the scale for all.
#pragma once

#include "product.h"

constexpr int kRotation = 64;

// What activations become, to meet 8-bit weights. Without VNNI, products of bytes would overflow, and are no faster.
#if defined(__AVX512VNNI__)
using Rounded = int8_t;
#elif defined(__AVX2__)
using Rounded = int16_t;
#else
using Rounded = float;
#endif

// A true product is (the integer sum - both rows' excess) * both rows' scale.
struct RowScale {
  float scale;
  uint32_t excess;
};

// Butterflies between the lanes that lie `Apart` or more apart.
template <int Apart = 1>
INLINE Floats rotate_lanes(Floats x) {
  const Floats partner = from_lanes<Floats>([=](int lane) { return x[lane ^ Apart]; });
  x = fma(x, from_lanes<Floats>([](int lane) { return lane & Apart ? -1.f : 1.f; }), partner);
  if constexpr (2 * Apart < kLanes) return rotate_lanes<2 * Apart>(x);
  return x;
}

// Rotates in place, which makes the row sqrt(kRotation) times longer. Returns the largest size, or NaN if any is not finite.
inline float rotate(Floats* row, int64_t depth) {
  constexpr int kVectors = kRotation / kLanes;
  Floats peak = {}, faults = {};
  for (Floats* block = row; block < row + depth / kLanes; block += kVectors) {
    Floats x[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) x[v] = rotate_lanes(block[v]);
    UNROLL for (int apart = 1; apart < kVectors; apart *= 2)
      UNROLL for (int v = 0; v < kVectors; ++v)
        if (!(v & apart)) {
          const Floats first = x[v], second = x[v + apart];
          x[v] = first + second, x[v + apart] = first - second;
        }
    Floats own = {};
    UNROLL for (int v = 0; v < kVectors; ++v) own = max(own, max(x[v], -x[v])), block[v] = x[v];
    peak = max(peak, own), faults += x[0] * 0.f;  // each result depends on the whole block
  }
  return largest(peak) + sum(faults);
}

// Stores the nearest integers to `row` scaled so that `peak` becomes `limit`, plus `zero`. Returns their sum and unit.
template <class T>
std::pair<uint32_t, float> round_row(const Floats* row, int64_t depth, float peak, int limit, int zero, T* out) {
  constexpr float kRounder = 12582912.f;  // a sum with this has the integer in its low bits
  const float unit = std::max(peak, 1e-30f) / limit;
  Words total = {};
  for (int64_t v = 0; v < depth / kLanes; ++v) {
    const Words rounded = (Words)fma(row[v], splat(1 / unit), splat(kRounder + zero)) - (Words)splat(kRounder);
    write(out + v * kLanes, __builtin_convertvector(rounded, std::conditional_t<sizeof(T) == 1, Quarters, Halves>));
    total += rounded;
  }
  return {sum(total), unit};
}

// What Winograd's form adds for one side: in each four values, the first two times the last two.
template <class T>
uint32_t cross_terms(const T* values, int64_t depth) {
  uint32_t total = 0;
  for (int64_t i = 0; i < depth; i += 4) total += values[i] * values[i + 2] + values[i + 1] * values[i + 3];
  return total;
}

// Both of these use up `row`.
inline RowScale round_weights(Floats* row, int64_t depth, Byte* out) {
  RowScale result{round_row(row, depth, rotate(row, depth), 127, kByteZero, out).second / kRotation, 0};
  if constexpr (std::is_same_v<Rounded, int16_t>) {
    result.excess = cross_terms(out, depth);
    for (int64_t i = 0; i < depth; i += 4) std::swap(out[i + 1], out[i + 2]);  // `widen` takes every other byte
  }
  return result;
}

template <class A>
RowScale round_activations(Floats* row, int64_t depth, A* out) {
  const float peak = rotate(row, depth);
  if constexpr (std::is_same_v<A, float>) {
    std::memcpy(out, row, depth * sizeof(float));
    return {1.f, 0};
  } else {
    // An int16 must leave room to add a weight, and no true sum may pass 31 bits.
    const int limit = std::min<int64_t>(sizeof(A) == 1 ? 127 : INT16_MAX - 255, INT32_MAX / (127 * depth));
    const auto [total, unit] = round_row(row, depth, peak, limit, 0, out);
    return {unit, total * kByteZero + (sizeof(A) == 1 ? 0 : cross_terms(out, depth))};
  }
}
