#pragma once

#include "checkpoint/sources.h"

/// The hub's files hold a tensor for each expert, where we stack them as Transformers 5 does; see `ParamSpec::pieces`.
namespace trainer {

/// Its pieces, in order and of one size; the parameter itself if it has none.
std::vector<ParamSpec> pieces_of(const ParamSpec& spec);

/// Parameters as the hub's files hold them.
struct InPieces {
  std::vector<ParamSpec> parameters;
  ParamSource source;
};

/// The arguments outlive the result.
InPieces in_pieces(std::span<const ParamSpec> parameters, const ParamSource& source = {});

/// Reads whole parameters from a source of their pieces.
ParamSource joined(ParamSource of_pieces);

/// Whether the files hold the parameter as its pieces, or fail to hold it either way.
bool is_in_pieces(const WeightFiles& files, const Naming& naming, const ParamSpec& spec);

}  // namespace trainer
