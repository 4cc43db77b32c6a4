// Calls every kernel on fixed inputs, and prints the results, so that builds for two machines can be compared.
#include <cstdio>

#include "weight.h"

namespace {

uint32_t state = 1;

std::vector<float> randoms(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = int32_t(state = state * 1664525 + 1013904223) / 2147483648.f;
  return values;
}

template <class T>
void show(const char* name, const std::vector<T>& values) {
  std::printf("%s", name);
  for (T value : values) std::printf(" %.9g", double(value));
  std::printf("\n");
}

struct Packed : Weight {
  std::vector<Words> memory[2];

  Packed(int64_t inputs, int64_t outputs, int64_t value_bytes, bool gated, Activation activation)
      : Weight{nullptr, nullptr, inputs, outputs, 0, value_bytes, gated, activation, 0.25f} {
    int64_t bytes[2];
    plan_weight(this, bytes, bytes + 1);
    for (int i : {0, 1}) memory[i].resize(bytes[i] / sizeof(Words));
    panels = memory[0].data(), terms = reinterpret_cast<PanelTerms*>(memory[1].data());
    const auto matrix = randoms(2 * inputs * outputs), bias = randoms(2 * outputs);
    pack_weight(this, matrix.data(), false, bias.data());
  }
};

void linears() {
  constexpr int kInputs = 301, kOutputs = 37;
  int activation = 0;
  for (int value_bytes : {4, 2, 1})
    for (int rows : {1, 2, 3, 4, 5, 6, 23}) {
      const Packed weight(kInputs, kOutputs, value_bytes, rows % 2, Activation(activation++ % 6));
      const auto x = randoms(rows * kInputs), gains = randoms(kInputs), residual = randoms(rows * kOutputs);
      std::vector<float> out(rows * kOutputs);
      linear(&weight, x.data(), false, rows, out.data(), false, residual.data(), nullptr, rows % 3 ? gains.data() : nullptr, nullptr, 1e-5f);
      show("linear", out);
    }
  const Packed down(kInputs, 3, 2, false, Activation::kNone), up(3, kOutputs, 2, false, Activation::kNone);
  const Adapter adapter{&down, &up, 3};
  const int32_t ids[] = {0, -1, 0};
  std::vector<float> x = randoms(3 * kInputs), out(3 * kOutputs);
  lora(&adapter, ids, reinterpret_cast<const char*>(x.data()), false, 3, kInputs, out.data(), kOutputs);
  show("lora", out);
}

// A prompt, and two decoding sequences behind a shared prefix.
void attentions() {
  constexpr int kTokens = 200, kHeads = 4, kKvHeads = 2, kDim = 24, kRows = 21;
  std::vector<int32_t> slots(3 * kTokens);
  for (size_t i = 0; i < slots.size(); ++i) slots[i] = i * 7 % kTokens;
  const int32_t query_bounds[] = {0, kRows - 2, kRows - 1, kRows}, key_bounds[] = {0, kTokens, 2 * kTokens, 3 * kTokens - 50};
  for (bool is_bf16 : {false, true}) {
    const auto qkv = randoms(kTokens * (kHeads + 2 * kKvHeads) * kDim), angles = randoms(kTokens * 16);
    std::vector<float> q(kTokens * kHeads * kDim), k(kTokens * kKvHeads * kDim), v(k), out(kRows * kHeads * kDim);
    rotary_kv_write(qkv.data(), angles.data(), 16, q.data(), false, k.data(), v.data(), kKvHeads * kDim, kDim, is_bf16,
                    slots.data(), kTokens, kHeads, kKvHeads, kDim);
    attention(q.data(), kHeads * kDim, false, k.data(), v.data(), kKvHeads * kDim, kDim, is_bf16, out.data(), query_bounds,
              key_bounds, slots.data(), 3, kHeads, kKvHeads, kDim, true, 2.f);
    show("attention", out);
  }
}

void rows_and_samples() {
  const auto x = randoms(1001), gains = randoms(143), shifts = randoms(143);
  std::vector<float> out(x.size()), taken(2 * 143);
  norm(x.data(), gains.data(), shifts.data(), out.data(), false, 7, 143, 1e-5f);
  show("norm", out);
  const int32_t rows[] = {5, -1};
  const int64_t tape[] = {4, int64_t(x.data()), int64_t(rows), 2, 143 * sizeof(float), int64_t(taken.data())};
  replay(tape, std::size(tape));
  show("take_rows", taken);
  std::vector<double> total(1);
  log_total(x.data(), x.size(), total.data());
  show("log_total", total);
  std::vector<int32_t> best(5);
  best_tokens(x.data(), x.size(), best.size(), best.data());
  show("best_tokens", best);
  std::vector<int64_t> drawn(4);
  for (int i = 0; i < 4; ++i) draw_token(x.data(), x.size(), 0.1f, i / 2 * 40, i % 2 ? 0.9 : 1, 0.01f, 0.37, &drawn[i]);
  show("draw_token", drawn);
}

}  // namespace

int main() { linears(), attentions(), rows_and_samples(); }
