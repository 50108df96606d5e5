#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "base/sizes.h"

namespace trainer {

/// A view of a row-major matrix in device memory. It owns nothing. A default one stands for an absent operand.
struct Tensor {
  std::byte* data = nullptr;
  DType type = DType::fp32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  ///< elements from one row to the next

  static Tensor dense(void* data, DType type, int64_t rows, int64_t cols) {
    return {static_cast<std::byte*>(data), type, rows, cols, cols};
  }

  TRAINER_HD explicit operator bool() const { return data != nullptr; }
  TRAINER_HD std::byte* address(int64_t row, int64_t col = 0) const {
    return data + (row * stride + col) * size_of(type);
  }
  template <class T>
  TRAINER_HD T& at(int64_t row, int64_t col) const {
    return reinterpret_cast<T*>(data)[row * stride + col];
  }

  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * size_of(type); }
  bool is_dense() const { return rows <= 1 || stride == cols; }

  // A part of an absent tensor is absent.
  Tensor row_range(Range r) const { return data ? Tensor{address(r.begin), type, r.size(), cols, stride} : *this; }
  Tensor col_range(Range c) const { return data ? Tensor{address(0, c.begin), type, rows, c.size(), stride} : *this; }

  // For dense tensors only.
  Tensor reshaped(int64_t new_rows, int64_t new_cols) const { return dense(data, type, new_rows, new_cols); }
  Tensor flat() const { return reshaped(1, size()); }
};

}  // namespace trainer
