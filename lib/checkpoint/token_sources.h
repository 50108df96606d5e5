#pragma once

#include "checkpoint/sources.h"

/// Sources for the rows of an embedding or head that train under LoRA; see TokenRows.
namespace trainer {

/// The parameter that holds trained rows of `table`, or null.
const ParamSpec* trained_rows_of(const ParamSpec& table, std::span<const ParamSpec> parameters);

/// `source`, with the trained rows starting as those of their tables.
ParamSource with_rows_from_tables(ParamSource source, std::span<const ParamSpec> parameters);

/// `out` holds `elements` of a table. Overwrites the rows of `rows.tokens` with what `source` has for `rows`.
void replace_rows(const ParamSpec& rows, const ParamSource& source, Range elements, float* out);

/// `source`, with the trained rows put into their tables.
ParamSource with_rows_in_tables(ParamSource source, std::span<const ParamSpec> parameters);

/// Those of `tokens` whose row in `table` has a near twin. Rows that training never told apart end up alike, whether
/// they were pushed down together as wrong answers, decayed to zero, or were filled in later.
std::vector<int64_t> untrained_tokens(const ParamSpec& table, const ParamSource& source,
                                      std::span<const int64_t> tokens);

}  // namespace trainer
