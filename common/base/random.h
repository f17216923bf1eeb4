// Counter-based randomness: a value depends only on a key and an index, so it is the same on
// every device and in any order of evaluation. Changing anything here changes trained models.
#pragma once

#include <cstdint>

namespace accrual {

// The `index`th output of SplitMix64 seeded with `key`. It also derives keys from keys.
constexpr uint64_t RandomBits(uint64_t key, uint64_t index) {
  uint64_t z = key + (index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// Uniform in [0, 1), in steps of 2^-24.
constexpr float RandomUniform(uint64_t key, uint64_t index) {
  return static_cast<float>(static_cast<int32_t>(RandomBits(key, index) >> 40)) * 0x1p-24F;
}

// The independent uses of a job's seed.
enum class Stream : uint8_t { kInit, kDeal, kShuffle, kAssignment, kRows };

constexpr uint64_t StreamKey(int64_t seed, Stream stream, uint64_t major, uint64_t minor = 0) {
  return RandomBits(RandomBits(RandomBits(seed, static_cast<uint64_t>(stream)), major), minor);
}

}  // namespace accrual
