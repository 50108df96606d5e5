#pragma once

#include "kernels/ops.h"

/// The GPU's kernels. Products and attention use LibTorch's current stream.
namespace trainer::cuda {

void run(const Op& op, void* stream);
void multiply(const Product& product);
void attend(const Attention& attention);
void attend_backward(const AttentionBackward& attention);
/// For sequences of one length. They throw where cuDNN does not serve the card, the type or the head size.
void attend_by_cudnn(const Attention& attention);
void attend_backward_by_cudnn(const AttentionBackward& attention);

}  // namespace trainer::cuda
