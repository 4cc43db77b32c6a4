// Finds the keys that decoding sequences share, from their slots alone.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

// These sequences have one query each, and the same keys from start to stop.
struct Stretch {
  std::vector<int32_t> sequences;
  int64_t start, stop;
};

// A tree, in whole blocks: a system prompt for all, say, and under it a photo for each half of them.
class SharedPrefixes {
 public:
  std::vector<std::vector<Stretch>> levels;  // each goes on from the one before
  std::vector<int64_t> length;               // of each sequence's keys that lie in stretches

  SharedPrefixes(const int32_t* query_bounds, const int32_t* key_bounds, const int32_t* slots, int64_t sequences, int64_t block)
      : length(sequences), key_bounds_(key_bounds), slots_(slots), block_(block) {
    std::vector<int32_t> decoding;
    for (int32_t i = 0; slots && i < sequences; ++i)
      if (query_bounds[i + 1] - query_bounds[i] == 1) decoding.push_back(i);
    branch(decoding, 0, 0);
  }

 private:
  const int32_t *key_bounds_, *slots_;
  const int64_t block_;

  bool has_block(int32_t sequence, int64_t start) const {
    return start + block_ <= key_bounds_[sequence + 1] - key_bounds_[sequence];
  }

  int compare(int32_t a, int32_t b, int64_t start) const {
    return std::memcmp(slots_ + key_bounds_[a] + start, slots_ + key_bounds_[b] + start, block_ * sizeof(int32_t));
  }

  // Groups sequences that agree before `start` by their next block.
  void branch(std::vector<int32_t> all, int64_t start, size_t level) {
    all.erase(std::remove_if(all.begin(), all.end(), [&](int32_t i) { return !has_block(i, start); }), all.end());
    std::sort(all.begin(), all.end(), [&](int32_t a, int32_t b) { return compare(a, b, start) < 0; });
    for (auto first = all.begin(), last = first; first != all.end(); first = last) {
      int64_t stop = start;
      auto agrees = [&](int32_t i) { return has_block(i, stop) && compare(*first, i, stop) == 0; };
      last = std::find_if_not(first, all.end(), agrees);
      if (last - first < 2) continue;
      while (std::all_of(first, last, agrees)) stop += block_;
      for (auto member = first; member != last; ++member) length[*member] = stop;
      levels.resize(std::max(levels.size(), level + 1));
      levels[level].push_back({{first, last}, start, stop});
      branch({first, last}, stop, level + 1);
    }
  }
};
