#pragma once

#include <array>
#include <variant>

#include "device/tensor.h"

/// The small kernels around a call of cuDNN. Each runs `apply(i)` for every i below `size()`, in any order.
namespace trainer::cudnn {

/// Q, K, V and the output; then the gradients of the output, Q, K and V.
constexpr int forward_operands = 4;
constexpr int all_operands = 8;

/// The sequences of one call. Empty ones follow them, up to the call's rounded count.
struct Sequences {
  const int32_t* starts = nullptr;  ///< [count + 1] rows, on the device
  int64_t count = 0;

  TRAINER_HD int32_t start(int64_t i) const { return starts[i < count ? i : count]; }
  TRAINER_HD int32_t length(int64_t i) const { return start(i + 1) - start(i); }
};

/// Where cuDNN finds packed sequences, on the device.
struct Ragged {
  int64_t count = 0;  ///< rounded
  int operands = 0;
  int32_t* lengths = nullptr;  ///< [count]
  /// For each operand, the elements from the call's first row to each sequence's first, and to the end of the last.
  int64_t* offsets = nullptr;

  /// Each operand's offsets begin on a multiple of 256 bytes.
  TRAINER_HD int64_t pitch() const { return round_up(count + 1, 32); }
  TRAINER_HD int64_t* offsets_of(int operand) const { return offsets + operand * pitch(); }
};

struct WriteOffsets {
  Sequences sequences;
  Ragged ragged;
  std::array<int64_t, all_operands> strides{};

  TRAINER_HD int64_t size() const { return ragged.count + 1; }
  TRAINER_HD void apply(int64_t i) const {
    if (i < ragged.count) ragged.lengths[i] = sequences.length(i);
    const int64_t row = sequences.start(i) - sequences.start(0);
    for (int operand = 0; operand < ragged.operands; ++operand) ragged.offsets_of(operand)[i] = row * strides[operand];
  }
};

/// Copies log-sums between cuDNN's layout and the one that all attention kernels share, so that one kernel's backward
/// pass can follow another's forward pass. cuDNN's padding gets zeros, since it reads whole tiles.
struct CopyLogSums {
  enum class Direction { from_padded, to_padded };

  Sequences sequences;
  Tensor padded;    ///< fp32 [rounded count * heads, rounded length]
  Tensor log_sums;  ///< fp32 [heads, tokens]
  Direction direction = Direction::from_padded;

  TRAINER_HD int64_t size() const { return padded.rows * padded.cols; }
  TRAINER_HD void apply(int64_t i) const {
    const int64_t row = i / padded.cols;
    const int64_t position = i % padded.cols;
    const int64_t sequence = row / log_sums.rows;
    auto& theirs = padded.at<float>(row, position);
    if (position >= sequences.length(sequence)) {
      if (direction == Direction::to_padded) theirs = 0;
      return;
    }
    auto& ours = log_sums.at<float>(row % log_sums.rows, sequences.start(sequence) + position);
    if (direction == Direction::to_padded) {
      theirs = ours;
    } else {
      ours = theirs;
    }
  }
};

using IndexKernel = std::variant<WriteOffsets, CopyLogSums>;

}  // namespace trainer::cudnn
