#pragma once

#include "inputs/inputs.h"

/// Whether the model at hand is the one that was trained.
namespace trainer {

/// When all the weights are read for their fingerprint.
enum class Reading {
  if_recorded,    ///< only to check the base of an adapter that records one
  unless_pinned,  ///< also if they are in a local folder
  always,
};

/// Of a model that is open in full; the caller fills in `storage`. An adapter whose base or tokenizer is not the one
/// that it records is an InputError. Collective.
ModelIdentity identify(const ModelInputs& model, const Ranks& ranks, Reading reading);

/// Whether the open weight files no longer hold what they held when `identity` was taken. Not collective. It reads them
/// only if they were touched.
bool was_overwritten(const ModelInputs& model, const ModelIdentity& identity);

/// What records without an identity hold as their note "model": a checksum of config.json and of the bytes of a local
/// folder's weight files. Collective.
std::string checksum_of_files(const ModelInputs& model, const Ranks& ranks);

}  // namespace trainer
