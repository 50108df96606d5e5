#include "data/holding_out.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/log.h"

namespace trainer {
namespace {

int64_t share_of(int64_t count, double fraction) {
  return std::clamp<int64_t>(std::llround(fraction * static_cast<double>(count)), 1, count - 1);
}

template <class... Arguments>
Subset all_of(const Arguments&... arguments) {
  return {std::make_shared<const Packed>(arguments...), {}};
}

Division hold_out_documents(const Packed& corpus, const DocumentSplit& split) {
  const TokenStore& store = corpus.store();
  warn_of_copies(overlap_within(store, split.name(), [&] { return split.held_out_documents(); }));
  return {all_of(store, split, Side::kept, corpus.length()), all_of(store, split, Side::held_out, corpus.length())};
}

std::optional<Division> hold_out_rows(const Packed& corpus, double fraction, uint64_t seed) {
  const int64_t rows = count_rows(corpus.store());
  if (rows < 2) return std::nullopt;
  const auto side = [&](Side which) {
    return all_of(corpus.store(), corpus.form(), corpus.length(), RowSplit{which, share_of(rows, fraction), seed});
  };
  return Division{side(Side::kept), side(Side::held_out)};
}

std::optional<Division> hold_out_sequences(const std::shared_ptr<const Packed>& corpus, double fraction,
                                           uint64_t seed) {
  if (corpus->size() < 2) return std::nullopt;
  const int64_t count = share_of(corpus->size(), fraction);
  return Division{{corpus, {Side::kept, count, seed}}, {corpus, {Side::held_out, count, seed}}};
}

Overlap copies_of(const Subset& validation) {
  return overlap_within(validation.corpus().store(), validation.fingerprint(), [&] {
    std::set<int64_t> documents;
    for (int64_t i = 0; i < validation.size(); ++i) {
      for (const int64_t document : validation.corpus().documents(validation.position(i))) documents.insert(document);
    }
    return std::vector(documents.begin(), documents.end());
  });
}

}  // namespace

std::optional<Division> hold_out(const std::shared_ptr<const Packed>& corpus, const DataConfig& config, uint64_t seed) {
  const double fraction = config.validation_fraction;
  const TokenStore& store = corpus->store();
  if (corpus->form() != Packed::Form::concat) {
    // Such sequences are whole documents already, but those of one row must stay on one side.
    auto division = count_rows(store) < store.summary().documents ? hold_out_rows(*corpus, fraction, seed)
                                                                  : hold_out_sequences(corpus, fraction, seed);
    if (division) warn_of_copies(copies_of(division->validation));
    return division;
  }
  if (config.is_version_1()) return hold_out_sequences(corpus, fraction, seed);
  if (const auto split = DocumentSplit::make(store, fraction, seed)) return hold_out_documents(*corpus, *split);
  if (corpus->size() > 1) {
    log::info("data.validation: with {}, no whole ones make up {} of the tokens, so stretches of them are held out.",
              counted(store.summary().documents, "document"), fraction);
  }
  return hold_out_sequences(corpus, fraction, seed);
}

void warn_of_copies(const Overlap& overlap) {
  if (overlap.shared == 0) return;
  log::warning("data.validation: data.train has a copy of {} of its {}, so its loss is too low; remove the duplicates",
               format_count(overlap.shared), counted(overlap.documents, "document"));
}

}  // namespace trainer
