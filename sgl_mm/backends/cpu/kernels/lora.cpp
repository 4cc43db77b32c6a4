// Low-rank adapters, chosen row by row.
#include "api.h"
#include "simd.h"

void lora(const Adapter* adapters, const int32_t* row_adapters, const char* x, int64_t x_is_bf16, int64_t rows,
          int64_t inputs, float* out, int64_t outputs) {
  thread_local std::vector<float> narrow;
  for (int64_t first = 0, count; first < rows; first += count) {
    const int32_t id = row_adapters[first];
    for (count = 1; first + count < rows && row_adapters[first + count] == id;) ++count;
    if (id < 0 || !adapters[id].down) {
      std::fill_n(out + first * outputs, count * outputs, 0.f);
      continue;
    }
    narrow.resize(count * adapters[id].rank);
    linear(adapters[id].down, x + first * inputs * (x_is_bf16 ? 2 : 4), x_is_bf16, count, narrow.data(), x_is_bf16,
           nullptr, nullptr, nullptr, nullptr, 0);
    linear(adapters[id].up, narrow.data(), x_is_bf16, count, out + first * outputs, false, nullptr, nullptr, nullptr,
           nullptr, 0);
  }
}
