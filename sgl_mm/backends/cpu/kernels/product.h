// The register-tiled matrix product under both the linear and the attention kernel.
//
// Every sum runs over the depth in order, whatever the tile's shape. So a row's result does not
// depend on the rows beside it, and neither does a request's answer on its batch.
#pragma once

#include "simd.h"

constexpr int kMaxVectors = 4;

// Beside the sums, a tile needs a register for each vector of b, one for a, and one to spare:
// without that one the compiler spills a sum, which halves the speed.
template <int Vectors>
constexpr int kRowsThatFit = std::min(8, (kRegisters - 2 - Vectors) / Vectors);

// With 16 registers, the widest rows are done in two halves.
template <int Width>
constexpr int kTileRows = kRowsThatFit<kRegisters == 16 && Width == kMaxVectors ? Width / 2 : Width>;

// c[row][vector] (+)= the sum over steps of a[row][step] * b[step][vector]
struct Product {
  const Word* a;  // broadcast, a word at a time
  int64_t a_row_stride, a_step_stride;
  const Words* b;  // [steps][Width]
  Floats* c;       // [rows][Width]
  int64_t steps;
  const Floats* keep = nullptr;  // [Width]: if given, the sums start from c times this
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
// The tile is `Vectors` of the `Width` vectors in a row, from `first` on.
template <class A, class B, int Rows, int Vectors, int Width, bool Prefetch>
INLINE void multiply_tile(const Product& p, int first) {
  constexpr int kParts = kPerWord<B> / kPerWord<A>;
  Floats sums[Rows][Vectors];
  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int v = 0; v < Vectors; ++v)
      sums[row][v] = p.keep ? p.c[row * Width + first + v] * p.keep[first + v] : Floats{};

#pragma GCC unroll 2
  for (int64_t step = 0; step < p.steps; ++step) {
    if constexpr (Prefetch) {
      const char* ahead = p.upcoming + step * p.upcoming_stride + first * sizeof(Words);
      constexpr int kLines = std::max(1, (Rows == kTileRows<Width> ? 2 : Vectors) * kLanes / 16);
      UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead + line * kCacheLine, 0, 2);
    }
    UNROLL for (int part = 0; part < kParts; ++part)
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Words a = Words{} + p.a[row * p.a_row_stride + (step * kParts + part) * p.a_step_stride];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          Words b = p.b[step * Width + first + v];
          if constexpr (kParts == 2) b = (Words)(part ? second_of_pairs(b) : first_of_pairs(b));
          sums[row][v] = multiply_add<A>(a, b, sums[row][v]);
        }
      }
  }

  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int v = 0; v < Vectors; ++v) p.c[row * Width + first + v] = sums[row][v];
}

template <class A, class B, int Width, bool Prefetch = false, int Rows = kTileRows<Width>>
INLINE void multiply(Product p, int64_t rows) {
  constexpr int kVectors = Rows <= kRowsThatFit<Width> ? Width : Width / 2;
  for (; rows >= Rows; rows -= Rows) {
    for (int first = 0; first < Width; first += kVectors) multiply_tile<A, B, Rows, kVectors, Width, Prefetch>(p, first);
    p.a += Rows * p.a_row_stride;
    p.c += Rows * Width;
    p.upcoming += p.steps * p.upcoming_stride;
  }
  if constexpr (Rows > 1)
    if (rows) multiply<A, B, Width, Prefetch, Rows - 1>(p, rows);
}
