#pragma once

#include <array>
#include <string>

#include "kernels/attention.h"

namespace trainer {

/// Whether a kernel takes some work.
struct Support {
  std::string refusal;  ///< why not

  explicit operator bool() const { return refusal.empty(); }
};

/// One implementation of attention. Work that has no `d_out` stands for the forward pass. All kernels keep log-sums in
/// one layout, so each pass may go to another.
struct AttentionBackend {
  /// An untested kernel counts in the memory plan, but gets no work until a self-test has turned it on.
  enum class State { absent, untested, on };

  const char* name = "";
  // These three are called from within `Stream::submit`.
  void (*forward)(const Attention& attention) = nullptr;
  void (*backward)(const AttentionBackward& work) = nullptr;
  Support (*supports)(const AttentionBackward& work) = [](const AttentionBackward&) { return Support{}; };
  /// Called at any time, in a dry run too. It never shrinks with more tokens or a longer sequence, and depends on
  /// nothing else that differs between batches.
  int64_t (*workspace_bytes)(const AttentionBackward& work) = [](const AttentionBackward&) { return int64_t{0}; };
  State state = State::absent;
};

/// The fastest first.
using AttentionList = std::array<AttentionBackend, 4>;

/// Runs the first kernel that is on and supports the work. If there is none, the Error has each one's refusal.
void run_attention(const AttentionList& list, const AttentionBackward& work);

}  // namespace trainer
