#pragma once

#include <array>
#include <functional>
#include <span>

#include "data/dataset.h"
#include "kernels/ops.h"

namespace trainer {

/// What generation adds to a batch: a cache for one sequence on one rank, or else `watch`, on any layout.
struct Decoding {
  /// All the indices that the kernels of one token's step read.
  struct Step {
    int32_t id, position;
    std::array<int32_t, 2> keys;  ///< their boundaries
    std::array<int32_t, 2> rows{0, 1};
  };

  std::vector<Tensor> keys, values;  ///< per block, [context, key heads * head size]; zero beyond the past
  int64_t past = 0;                  ///< tokens that are already there
  Step* step = nullptr;              ///< on the device; if present, a batch of one token reads it and not its own words
  Tensor logits;                     ///< receives the last token's, as fp32 [1, vocabulary]
  /// Gets this tensor rank's logits of the tokens that have a target, a chunk at a time, with those tokens' serials.
  /// It may queue reads of them on the compute stream.
  std::function<void(const op::Logits&, const Tensor& serials)> watch;
};

/// How tensor ranks share a micro-batch's tokens between layers. The tokens are cut into pieces, each of which is
/// gathered or summed while another is multiplied, and every rank owns an equal run of each piece.
struct TokenShare {
  int rank = 0;
  int ranks = 1;
  int pieces = 1;

  /// Rows among this rank's own, of `tokens` in all.
  Range own_piece(int64_t tokens, int piece) const { return even_part(tokens / ranks, pieces, piece); }
  /// Rows among all.
  Range whole_piece(int64_t tokens, int piece) const {
    const Range own = own_piece(tokens, piece);
    return {own.begin * ranks, own.end * ranks};
  }
};

/// A micro-batch: sequences laid end to end with no padding between them. Index tensors are int32 [1, n].
struct Batch {
  int64_t tokens = 0;  ///< a multiple of the tensor degree; may be zero
  Tensor ids, positions;
  Tensor serials;  ///< each token's number within the step, the same on every layout
  Boundaries sequences, keys;
  op::Grouping by_id, by_position;

  Tensor scored;   ///< the rows that have a target
  Tensor targets;  ///< their targets
  Tensor scored_serials;
  Tensor score_of_row;  ///< each row's place in `scored`, or -1

  TokenShare share;
  Tensor own_serials;
  /// Where each `Sequence` lies: among all rows, this tensor rank's own, and those that are scored.
  Boundaries records, own_records, scored_records;

  const Decoding* decoding = nullptr;
};

/// The int32 words that a batch of up to `tokens` tokens takes.
int64_t batch_words(int64_t tokens);

struct BatchMemory {
  int32_t* on_host;
  int32_t* on_device;  ///< where the caller copies the words before the batch is used
};

/// Writes the batch into host memory. The tokens of `sequences[i]` are numbered from `first_serial + i * serial_step`.
Batch pack_batch(std::span<const Sequence> sequences, int64_t first_serial, int64_t serial_step, TokenShare share,
                 BatchMemory memory, const Decoding* decoding = nullptr);

}  // namespace trainer
