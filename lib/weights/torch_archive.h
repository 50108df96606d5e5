#pragma once

#include "weights/stored_tensor.h"

namespace trainer {

/// The tensors of a state dict that torch.save wrote, as a ZIP archive or in the format of PyTorch before 1.6. Nothing
/// in the file is executed. A damaged file, or one that holds anything but named, dense tensors, is an InputError.
StoredTensors list_torch_archive(const File& file);

}  // namespace trainer
