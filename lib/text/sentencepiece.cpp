// A tokenizer.model, run by the sentencepiece library.

#include <sentencepiece_processor.h>

#include "text/codec.h"
#include "text/unicode.h"

namespace trainer::text {
namespace {

using sentencepiece::SentencePieceProcessor;

constexpr std::string_view space_mark = "\u2581";

void check(const sentencepiece::util::Status& status, std::string_view what) {
  if (!status.ok()) throw InputError("{} ({})", what, status.ToString());
}

class SentencePiece final : public Codec {
 public:
  explicit SentencePiece(const std::string& model) {
    check(processor_.LoadFromSerializedProto(model), "neither JSON nor a sentencepiece model");
    // Appending to a protocol buffer overrides its fields. These bytes say normalizer_spec.add_dummy_prefix = false.
    check(unprefixed_.LoadFromSerializedProto(model + std::string("\x1A\x02\x18\x00", 4)), "not a sentencepiece model");
    for (int id = 0; id < processor_.GetPieceSize(); ++id) {
      const std::string& piece = processor_.IdToPiece(id);
      if (find_invalid_utf8(piece) != std::string_view::npos) throw InputError("piece {} is not valid UTF-8", id);
      vocabulary_.add(piece, id);
    }
    adds_prefix_ = processor_.Normalize("a").starts_with(space_mark);
    std::vector<std::vector<int>> best;
    is_unigram_ = processor_.NBestEncode("a", 2, &best).ok();
  }

  std::optional<std::string> piece(int id) const {
    return id < 0 ? std::nullopt : std::optional(processor_.IdToPiece(id));
  }
  const SentencePieceProcessor& processor() const { return processor_; }

  const Vocabulary& vocabulary() const override { return vocabulary_; }
  bool add_normalized(const AddedToken& /*token*/) override { return false; }

  void encode(std::string_view text, After after, Scratch& /*scratch*/, std::vector<int32_t>& ids) const override {
    const std::vector<int> found = ids_of(text, after);
    ids.insert(ids.end(), found.begin(), found.end());
  }

  std::string decode(std::string_view token) const override {
    if (const auto byte = fallback_byte(token)) return {*byte};
    std::string buffer;
    return std::string(replace_all(token, space_mark, " ", buffer));
  }

  bool strips_first_space() const override { return adds_prefix_; }
  size_t reach() const override { return 4 * vocabulary_.longest() + 64; }

  bool can_cut(Window window, const AddedTokens& verbatim) const override {
    // A unigram model sums scores in float, so its choices depend on the length of all the text before.
    if (is_unigram_ || !verbatim.allow_cut(window.text, window.offset, reach())) return false;
    const std::string_view before = window.text.substr(0, window.offset);
    const std::string whole = unprefixed_.Normalize(window.text);
    const size_t offset = unprefixed_.Normalize(before).size();
    if (offset < vocabulary_.longest() || offset + vocabulary_.longest() > whole.size()) return false;
    if (vocabulary_.has_token_across(whole, offset)) return false;
    // What is left to go wrong is local: the model's own normalization, and the fusing of unknown characters.
    std::vector<int> ids = ids_of(before, After::text);
    for (const int id : ids_of(window.text.substr(window.offset), After::text)) ids.push_back(id);
    return ids == ids_of(window.text, After::text);
  }

 private:
  std::vector<int> ids_of(std::string_view text, After after) const {
    // Models that trim their input would lose a leading space; the prefix brings it back.
    const bool restores_space = after != After::nothing && adds_prefix_ && text.size() > 1 && text[0] == ' ';
    const SentencePieceProcessor& processor = after == After::nothing || restores_space ? processor_ : unprefixed_;
    std::vector<int> ids;
    check(processor.Encode(text.substr(restores_space ? 1 : 0), &ids), "sentencepiece cannot encode this text");
    return ids;
  }

  SentencePieceProcessor processor_;
  SentencePieceProcessor unprefixed_;
  Vocabulary vocabulary_;
  bool adds_prefix_ = false;
  bool is_unigram_ = false;
};

}  // namespace

Definition read_sentencepiece(const std::string& model, const Settings& settings) {
  auto codec = std::make_unique<SentencePiece>(model);
  const SentencePieceProcessor& processor = codec->processor();
  Definition definition{.eos = codec->piece(processor.eos_id())};
  if (settings.add_bos.value_or(true)) definition.bos = settings.bos ? settings.bos : codec->piece(processor.bos_id());
  // The library never reads these in text, but Transformers does, and chat templates rely on it.
  for (int id = 0; id < processor.GetPieceSize(); ++id) {
    if (processor.IsControl(id) || processor.IsUnknown(id)) definition.added.push_back({processor.IdToPiece(id)});
  }
  definition.codec = std::move(codec);
  return definition;
}

}  // namespace trainer::text
