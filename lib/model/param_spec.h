#pragma once

#include <string>
#include <vector>

#include "base/sizes.h"

namespace trainer {

/// Where a parameter's rows lie in its Hugging Face tensor.
struct RowMap {
  bool transposed = false;  ///< our rows are the stored columns
  int64_t offset = 0;
  int64_t group = 0;  ///< with `period`: runs of this many rows lie that far apart
  int64_t period = 0;
  int64_t head_size = 0;  ///< with `pairs`: each head begins with that many adjacent pairs, which we hold as two halves
  int64_t pairs = 0;

  int64_t stored(int64_t row) const {
    if (const int64_t i = pairs > 0 ? row % head_size : 0; i < 2 * pairs) row += i % pairs * 2 + i / pairs - i;
    return offset + (group > 0 ? row / group * period + row % group : row);
  }
};

/// How a parameter's gradient relates to the other tensor ranks'.
enum class Spread {
  split,       ///< each rank has its own rows
  replicated,  ///< each has all rows, and a part of their gradient
  by_expert,   ///< as `split`, and so have the ranks of `parallel.expert`
};

enum class Fill { normal, uniform, zeros, ones };

/// All that is known about a parameter. Loading, export, checkpoints, sharding and the gradient norm derive from it.
/// A parameter is a matrix whose rows run along the side that tensor parallelism splits; a vector has one column.
struct ParamSpec {
  std::string tensor;  ///< the Hugging Face name; for an adapter, without PEFT's prefix
  std::string part;    ///< such as "q" or "gate", where several parameters share the tensor
  std::vector<int64_t> stored_shape;
  RowMap source;
  int64_t experts = 0;  ///< whose matrices it stacks, if any
  /// The equal runs of rows that the hub's files cut it into, if they do not hold `tensor`: the names for one expert,
  /// with * for its number.
  std::vector<std::string> pieces;

  int64_t rows = 0;
  int64_t cols = 1;
  Range local;  ///< this tensor rank's rows
  Spread spread = Spread::replicated;

  Fill fill = Fill::zeros;
  float fill_scale = 0;
  bool decays = false;
  bool trained = true;
  bool tuned = true;  ///< trained by the run that this model belongs to, though perhaps only evaluated now
  bool adapter = false;
  bool per_token = false;        ///< one row for each token of the vocabulary
  bool quantised = false;        ///< rests in NF4
  bool input_down_rows = false;  ///< a projection's input runs along the rows
  int64_t padding = 0;           ///< unused columns after each row of a frozen weight on the device; see Linear

  std::vector<int64_t> tokens;  ///< of trained rows of an embedding or head; see TokenRows

  std::string name() const { return part.empty() ? tensor : tensor + ":" + part; }
  bool is_vector() const { return stored_shape.size() == 1; }
  int64_t size() const { return rows * cols; }
  /// This tensor rank's elements, among all of the parameter's.
  Range local_elements() const { return {local.begin * cols, local.end * cols}; }
};

}  // namespace trainer
