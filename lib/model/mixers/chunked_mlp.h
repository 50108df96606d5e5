#pragma once

#include "model/decoder.h"

namespace trainer {

/// Makes the dense MLPs of `cut.chunked_blocks` run in `cut.mlp_chunks` runs of tokens. Such a layer saves nothing of
/// its MLP: the backward pass computes each chunk again, and settles its gradients before the next. So these blocks
/// must be recomputed in full, and no sink may hold their operands. Parallel-residual blocks must have been halved.
void chunk_mlps(Decoder& decoder, const Cut& cut);

}  // namespace trainer
