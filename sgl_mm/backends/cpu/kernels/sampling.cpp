// What the sampler asks of one row of logits. Each may be minus infinity, but not all.
#include <cmath>

#include "api.h"
#include "functions.h"

namespace {

constexpr int kRun = 256;          // weights that are summed as floats
constexpr float kMarginStep = 4;   // in nats
constexpr int kMarginSteps = 6;

using Ids = std::vector<int32_t>;

struct Row {
  const float* logits;
  int64_t size;
  float temperature, peak;

  Row(const float* logits, int64_t size, float temperature) : logits(logits), size(size), temperature(temperature) {
    Floats peaks = splat(-INFINITY);
    for (int64_t i = 0; i < size; i += kLanes) peaks = max(peaks, at(i));
    peak = largest(peaks);
  }

  INLINE Floats at(int64_t i) const {
    if (i + kLanes <= size) return load(logits + i);
    return from_lanes<Floats>([&](int lane) { return i + lane < size ? logits[i + lane] : -INFINITY; });
  }

  // Fills `weights`, of which the largest is 1 and those under `least` are 0. Returns the sum up to each run's end.
  std::vector<double> weigh(Floats* weights, float least) const {
    std::vector<double> totals;
    double total = 0;
    for (int64_t start = 0; start < size; start += kRun) {
      Floats run = {};
      for (int64_t i = start; i < std::min(size, start + kRun); i += kLanes) {
        const Floats weight = exp2((at(i) - peak) * (kLog2e / temperature));
        run += weights[i / kLanes] = weight < least ? Floats{} : weight;
      }
      totals.push_back(total += sum(run));
    }
    return totals;
  }

  // The best tokens, at least so many that `is_enough`, ranked as far as `most`. Ties go to the lower id.
  // Most of the mass is usually near the peak, and sorting all tokens would cost more than the model's step.
  template <class Enough>
  Ids leaders(size_t most, Enough is_enough) const {
    Ids ids;
    for (int step = 1; step == 1 || (ids.size() < most && !is_enough(ids)); ++step) {
      const float floor = step > kMarginSteps ? -INFINITY : peak - step * kMarginStep * temperature;
      ids.clear();
      for (int32_t id = 0; id < size; ++id)
        if (__builtin_expect(logits[id] >= floor, 0)) ids.push_back(id);
      if (step > kMarginSteps) break;
    }
    auto is_before = [&](int32_t a, int32_t b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; };
    if (ids.size() > most) std::nth_element(ids.begin(), ids.begin() + most, ids.end(), is_before), ids.resize(most);
    std::sort(ids.begin(), ids.end(), is_before);
    return ids;
  }
};

// The first of `count` weights at which their sum reaches `target`. If rounding leaves it short, the last that is not 0.
template <class Weight>
int64_t reach(int64_t count, Weight weight, double target) {
  int64_t found = 0;
  for (int64_t i = 0; i < count && target > 0; ++i)
    if (weight(i) > 0) found = i, target -= weight(i);
  return found;
}

}  // namespace

void log_total(const float* logits, int64_t size, double* out) {
  const Row row(logits, size, 1);
  *out = row.peak + std::log(row.weigh(scratch(ceil_div(size, kLanes)), 0).back());
}

void best_tokens(const float* logits, int64_t size, int64_t count, int32_t* out) {
  const Ids ids = Row(logits, size, 1).leaders(count, [](const Ids&) { return false; });
  std::copy(ids.begin(), ids.end(), out);
}

void draw_token(const float* logits, int64_t size, float temperature, int64_t top_k, double top_p, float min_p,
                double uniform, int64_t* out) {
  const Row row(logits, size, temperature);
  const bool has_top_k = 0 < top_k && top_k < size, is_ranked = has_top_k || top_p < 1;
  Floats* vectors = scratch(ceil_div(size, kLanes));
  const std::vector<double> totals = row.weigh(vectors, is_ranked ? 0 : min_p);
  const float* weights = reinterpret_cast<const float*>(vectors);
  if (!is_ranked) {
    const double target = (1 - uniform) * totals.back();
    const int64_t run = std::lower_bound(totals.begin(), totals.end(), target) - totals.begin(), start = run * kRun;
    auto weight = [&](int64_t i) { return weights[start + i]; };
    *out = start + reach(std::min<int64_t>(kRun, size - start), weight, target - (run ? totals[run - 1] : 0));
    return;
  }
  auto mass = [&](const Ids& ids) {
    double total = 0;
    for (int32_t id : ids) total += weights[id];
    return total;
  };
  Ids ids = row.leaders(has_top_k ? top_k : size, [&](const Ids& ids) { return !has_top_k && mass(ids) >= top_p * totals.back(); });
  auto weight = [&](int64_t i) { return weights[ids[i]]; };
  if (top_p < 1) ids.resize(reach(ids.size(), weight, top_p * (has_top_k ? mass(ids) : totals.back())) + 1);
  while (ids.size() > 1 && weights[ids.back()] < min_p) ids.pop_back();
  *out = ids[reach(ids.size(), weight, (1 - uniform) * mass(ids))];
}
