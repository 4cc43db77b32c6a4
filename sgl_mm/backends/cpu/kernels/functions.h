// Elementwise functions on vectors.
#pragma once

#include "simd.h"

constexpr float kLog2e = 1.4426950408889634f;

// 2^x for x <= 127, within 2e-7 of the value; exactly 1 at 0, and exactly 0 from -127 down.
INLINE Floats exp2(Floats x) {
  constexpr int kDegree = 6;
  constexpr float kTaylor[] = {1.f,           0.6931471806f, 0.2402265070f, 0.0555041087f,
                               0.0096181291f, 0.0013333558f, 0.0001540353f};
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 12582912.f + 127.f;
  x = max(splat(-127.f), x);
  Floats shifted = x + kRounder, fraction = x - (shifted - kRounder), series = splat(kTaylor[kDegree]);
  UNROLL for (int i = kDegree - 1; i >= 0; --i) series = fma(series, fraction, splat(kTaylor[i]));
  return series * (Floats)((Words)shifted << 23);
}

// The same, in half the instructions where the result is about to be rounded to bf16: within 1e-4.
template <class T>
INLINE Floats exp2_for(Floats x) {
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<T, bf16>) {
    const Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(fma(fma(fma(splat(0.0770670f), f, splat(0.2276450f)), f, splat(0.6951168f)), f, splat(1.f)), x);
  }
#endif
  return exp2(x);
}

// x * sigmoid(y)
INLINE Floats times_sigmoid(Floats x, Floats y) { return x / (1.f + exp2(min(splat(100.f), y * -kLog2e))); }

INLINE Floats gelu_tanh(Floats x) {
  constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
  return times_sigmoid(x, x * fma(x * x, splat(kCubic), splat(kLinear)));
}

// By formula 7.1.26 of Abramowitz and Stegun, whose error in erf is under 1.5e-7.
INLINE Floats gelu(Floats x) {
  constexpr float kSeries[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats z = max(-x, x) * 0.7071067812f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f)), series = {};
  UNROLL for (float term : kSeries) series = fma(series, t, splat(term));
  Floats tail = 0.5f * series * t * exp2(z * z * -kLog2e);
  return x * (x > 0.f ? 1.f - tail : tail);
}

// In the order of ACTIVATION_CODES in packing.py.
enum class Activation : int64_t { kNone, kSilu, kGelu, kGeluTanh, kRelu, kSigmoid };

// Calls `body` with the function itself, so that the choice stays outside its loops.
template <class Body>
INLINE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kNone: return body([](Floats x) { return x; });
    case Activation::kSilu: return body([](Floats x) { return times_sigmoid(x, x); });
    case Activation::kGelu: return body([](Floats x) { return gelu(x); });
    case Activation::kGeluTanh: return body([](Floats x) { return gelu_tanh(x); });
    case Activation::kRelu: return body([](Floats x) { return max(Floats{}, x); });
    case Activation::kSigmoid: return body([](Floats x) { return times_sigmoid(splat(1.f), x); });
  }
}
