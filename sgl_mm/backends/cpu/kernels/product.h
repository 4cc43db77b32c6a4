// The register-tiled matrix product under both the linear and the attention kernel.
//
// Every sum runs over the depth in order, whatever the tile's shape. So a row's result does not
// depend on the rows beside it, and neither does a request's answer on its batch.
#pragma once

#include "simd.h"

constexpr int kMaxVectors = 4;

// As many rows as leave registers for the operands.
template <int Vectors>
constexpr int kTileRows = std::min(8, (kRegisters == 32 ? 24 : 12) / Vectors);

// c[row][vector] (+)= the sum over steps of a[row][step] * b[step][vector]
struct Product {
  const Word* a;  // broadcast, a word at a time
  int64_t a_row_stride, a_step_stride;
  const Words* b;  // [steps][Vectors]
  Floats* c;       // [rows][Vectors]
  int64_t steps;
  const Floats* keep = nullptr;  // [Vectors]: if given, the sums start from c times this
  // Memory that is needed next, to be fetched meanwhile at so many bytes a step.
  const char* upcoming = nullptr;
  int64_t upcoming_stride = 0;
};

template <class T>
INLINE Floats multiply_add(Words a, Words b, Floats c) {
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<T, bf16>) return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#endif
  return fma((Floats)a, (Floats)b, c);
}

// A is the type of the arithmetic. Where B is narrower, it is widened in registers.
template <class A, class B, int Rows, int Vectors, bool Prefetch>
INLINE void multiply_tile(const Product& p) {
  constexpr int kParts = kPerWord<B> / kPerWord<A>;
  Floats sums[Rows][Vectors];
  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = p.keep ? p.c[row * Vectors + v] * p.keep[v] : Floats{};

#pragma GCC unroll 2
  for (int64_t step = 0; step < p.steps; ++step) {
    if constexpr (Prefetch) {
      const char* ahead = p.upcoming + step * p.upcoming_stride;
      constexpr int kLines = Rows == kTileRows<Vectors> ? 2 : 4;
      UNROLL for (int line = 0; line < kLines * kLanes / 16; ++line) __builtin_prefetch(ahead + line * kCacheLine, 0, 2);
    }
    UNROLL for (int part = 0; part < kParts; ++part) {
      auto a = [&](int row) { return Words{} + p.a[row * p.a_row_stride + (step * kParts + part) * p.a_step_stride]; };
      auto b = [&](int v) {
        Words words = p.b[step * Vectors + v];
        return kParts == 1 ? words : (Words)(part ? second_of_pairs(words) : first_of_pairs(words));
      };
      // The shorter side stays in registers while the longer one passes through.
      if constexpr (Rows >= Vectors) {
        UNROLL for (int row = 0; row < Rows; ++row)
          UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = multiply_add<A>(a(row), b(v), sums[row][v]);
      } else {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          Words column = b(v);
#ifdef __AVX2__
          asm("" : "+v"(column));  // or GCC loads it again for every row
#endif
          UNROLL for (int row = 0; row < Rows; ++row) sums[row][v] = multiply_add<A>(a(row), column, sums[row][v]);
        }
      }
    }
  }

  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int v = 0; v < Vectors; ++v) p.c[row * Vectors + v] = sums[row][v];
}

template <class A, class B, int Vectors, bool Prefetch = false, int Rows = kTileRows<Vectors>>
INLINE void multiply(Product p, int64_t rows) {
  for (; rows >= Rows; rows -= Rows) {
    multiply_tile<A, B, Rows, Vectors, Prefetch>(p);
    p.a += Rows * p.a_row_stride;
    p.c += Rows * Vectors;
    p.upcoming += p.steps * p.upcoming_stride;
  }
  if constexpr (Rows > 1)
    if (rows) multiply<A, B, Vectors, Prefetch, Rows - 1>(p, rows);
}
