// The product with a panel of 4-bit codes. Each input looks its group up, so the groups may come in any order.
#pragma once

#include "weight.h"

// Turns `steps` words of each output into values of the type A. `groups` starts at their first input.
template <class A>
INLINE void widen_nibbles(const Words* codes, int64_t steps, const int32_t* groups, const GroupTerms* terms, Words* out) {
  for (int64_t step = 0; step < steps; ++step, codes += kMaxVectors, groups += kPerWord<Nibble>) {
    prefetch(codes + steps * kMaxVectors, kMaxVectors * sizeof(Words));
    UNROLL for (int part = 0; part < kPerWord<Nibble>; part += kPerWord<A>) {
      const GroupTerms &first = terms[groups[part]], &second = terms[groups[part + kPerWord<A> - 1]];
      UNROLL for (int v = 0; v < kMaxVectors; ++v) {
        auto value = [&](int place, const GroupTerms& group) {
          return fma(__builtin_convertvector((Ints)(codes[v] >> 4 * place & 15), Floats), group.scale[v], group.offset[v]);
        };
        if constexpr (std::is_same_v<A, bf16>) *out++ = make_pairs(value(part, first), value(part + 1, second));
        else *out++ = (Words)value(part, first);
      }
    }
  }
}

// `widened` has room for `BlockSteps` words of each output.
template <class A, int BlockSteps>
void multiply_nibbles(const Weight& w, const Word* x, int64_t stride, int64_t rows, int64_t panel, Floats* sums, Words* widened) {
  constexpr int kParts = kPerWord<Nibble> / kPerWord<A>;
  for (int64_t start = 0; start < w.steps(); start += BlockSteps / kParts) {
    const int64_t count = std::min<int64_t>(BlockSteps / kParts, w.steps() - start);
    widen_nibbles<A>(w.panel(panel) + start * kMaxVectors, count, w.groups() + start * kPerWord<Nibble>, w.group_terms(panel), widened);
    multiply<A, A, kMaxVectors>({x + start * kParts, stride, 1, widened, sums, count * kParts, start ? kWhole : nullptr}, rows);
  }
}
