#pragma once

#include "output/run_folder.h"
#include "privacy/ledger.h"

/// What a private run may spend, and what it has spent.
namespace trainer {

/// The note of a checkpoint that holds the ledger as it was then.
constexpr const char* ledger_note = "privacy_ledger";

/// The last step of resolving a private run: the noise multiplier that its budget allows. Collective.
Run with_noise(Run run);

/// The claimed folder's ledger, or a checkpoint's copy if that counts more. Collective.
std::optional<Ledger> find_ledger(const Run& run, const RunFolder& folder);

/// What a run that starts anew keeps of the ledger before it, with a warning that their costs add up.
Ledger carried_over(const Ledger& ledger);

/// The ledger that the run goes on with, if it is private. Steps that were `found` to have been spent with other
/// settings are a SettingError. Collective.
std::optional<Ledger> open_ledger(const Run& run, const RunFolder& folder, const std::optional<Ledger>& found);

/// How many of `wanted` further steps the budget pays for. Collective.
int64_t affordable_steps(const Run& run, const Ledger& ledger, int64_t wanted);

/// Says what a run will spend in `steps` more steps, and which settings do not apply.
void announce_privacy(const Ledger& ledger, int64_t steps);

}  // namespace trainer
