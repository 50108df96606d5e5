#include "model/mixers/chunked_mlp.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "model/mixers/mlp.h"
#include "model/sublayer.h"

namespace trainer {
namespace {

/// A run of a micro-batch's tokens as a batch of its own, with a sink that knows where the run lies.
class Chunk : public GradientSink {
 public:
  Chunk(const Pass& whole, std::span<const ParamSpec> parameters, int index, int count)
      : GradientSink(parameters), whole_(whole) {
    // Tensor ranks gather their tokens piece by piece, so a chunk is whole pieces.
    const Batch& all = whole.batch;
    const int pieces = std::max(1, all.share.pieces / count);
    TokenShare cut = all.share;
    cut.pieces = pieces * count;
    own = {cut.own_piece(all.tokens, index * pieces).begin, cut.own_piece(all.tokens, (index + 1) * pieces - 1).end};
    batch_.share = all.share;
    batch_.share.pieces = pieces;
    batch_.tokens = own.size() * cut.ranks;
    batch_.serials = all.serials.col_range({own.begin * cut.ranks, own.end * cut.ranks});
    batch_.own_serials = all.own_serials.col_range(own);
  }

  /// Gives back what the last pass took.
  Pass begin_pass(int64_t scratch_mark) {
    whole_.saved.rewind();
    whole_.scratch.rewind(scratch_mark);
    return whole_.with(batch_, *this);
  }

  bool keeps_records_apart() const override { return whole_.sink.keeps_records_apart(); }

  void flush(const Kernels& kernels, ParamViews& views) override {
    const Batch& all = whole_.batch;
    for (const auto& [param, what, records, first_row] : std::exchange(pending_, {})) {
      ensure(!whole_.sink.holds(param), "no sink holds a chunk's operands");
      const bool of_own = records == &batch_.own_records;
      whole_.sink.cover(of_own ? all.own_records : all.records, first_row + own.begin * (of_own ? 1 : all.share.ranks));
      whole_.sink.add(param, what);
    }
    whole_.sink.flush(kernels, views);
  }

  Range own;  ///< among this tensor rank's rows

 private:
  const Pass& whole_;
  Batch batch_;
};

/// An MLP's sublayer, a chunk at a time. It may also hold the attention that runs beside it, so that a
/// parallel-residual block still has one input to keep.
class ChunkedMlp : public Layer {
 public:
  ChunkedMlp(std::unique_ptr<Layer> attention, std::unique_ptr<Layer> mlp, int input_planes,
             std::span<const ParamSpec> specs, int chunks)
      : Layer(*mlp),
        attention_(std::move(attention)),
        mlp_(std::move(mlp)),
        has_planes_(input_planes == 2),
        specs_(specs),
        chunks_(chunks) {
    flushes_at_once = true;
    if (!attention_) return;
    attention_->output_planes = 1;
    name = format_text("block {}", block);
    flops_per_token += attention_->flops_per_token;
    std::erase_if(parameters, [&](int param) { return std::ranges::count(attention_->parameters, param) > 0; });
    parameters.insert(parameters.begin(), attention_->parameters.begin(), attention_->parameters.end());
  }

  void forward(const Pass& pass, const Tensor& x, const Tensor& y) const override {
    if (attention_) attention_->forward(pass, x, y);
    for (int index = 0; y && index < chunks_; ++index) {
      Chunk chunk(pass, specs_, index, chunks_);
      const Tensor input = input_of(pass, chunk.own, x, attention_ ? y : x);
      mlp_->forward(chunk.begin_pass(pass.scratch.mark()), input, y.row_range(chunk.own));
    }
  }

  void backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const override {
    if (attention_) {
      attention_->backward(pass, x, d_y, d_x);
      pass.sink.flush(pass.kernels, pass.views);
    }
    for (int index = 0; index < chunks_; ++index) {
      Chunk chunk(pass, specs_, index, chunks_);
      const Tensor input = input_of(pass, chunk.own, x, x);
      const Tensor d_own = d_x.row_range(chunk.own);
      const Tensor d_input = d_x && has_planes_ ? pass.scratch.take(input.type, input.rows, input.cols) : d_own;
      const int64_t mark = pass.scratch.mark();
      mlp_->forward(chunk.begin_pass(mark), input, {});
      mlp_->backward(chunk.begin_pass(mark), input, d_y.row_range(chunk.own), d_input);
      chunk.flush(pass.kernels, pass.views);
      const Tensor d_first = d_input.row_range({0, chunk.own.size()});
      if (d_x) attention_ ? pass.kernels.add(d_own, d_first) : pass.kernels.copy(d_own, d_first);
    }
    if (d_x && has_planes_ && !attention_) pass.kernels.copy(d_x.row_range({d_y.rows, d_x.rows}), d_y);
  }

  std::vector<const Linear*> projections() const override {
    std::vector<const Linear*> all = mlp_->projections();
    if (attention_) std::ranges::copy(attention_->projections(), std::back_inserter(all));
    return all;
  }

 private:
  /// Starts the scratch afresh. Where the MLP takes two planes, they are the first of `x` and the last of `result`.
  Tensor input_of(const Pass& pass, Range own, const Tensor& x, const Tensor& result) const {
    pass.scratch.rewind();
    if (!has_planes_) return x.row_range(own);
    const Tensor planes = pass.scratch.take(x.type, 2 * own.size(), x.cols);
    pass.kernels.copy(planes.row_range({0, own.size()}), x.row_range(own));
    pass.kernels.copy(planes.row_range({own.size(), planes.rows}),
                      result.row_range(own.shifted(result.rows - pass.own_tokens())));
    return planes;
  }

  std::unique_ptr<Layer> attention_, mlp_;
  bool has_planes_;
  std::span<const ParamSpec> specs_;
  int chunks_;
};

}  // namespace

void chunk_mlps(Decoder& decoder, const Cut& cut) {
  for (std::unique_ptr<Layer>& layer : std::exchange(decoder.layers, {})) {
    const auto* sublayer = dynamic_cast<const Sublayer*>(layer.get());
    if (sublayer != nullptr && layer->block < cut.chunked_blocks && sublayer->mixers.size() == 1 &&
        dynamic_cast<const Mlp*>(sublayer->mixers.front().get()) != nullptr) {
      const int planes = sublayer->input_planes;
      std::unique_ptr<Layer> attention;
      if (planes == 2 && !cut.halve_parallel_blocks) {
        attention = std::move(decoder.layers.back());
        decoder.layers.pop_back();
      }
      layer = std::make_unique<ChunkedMlp>(std::move(attention), std::move(layer), planes, decoder.parameters,
                                           cut.mlp_chunks);
    }
    decoder.layers.push_back(std::move(layer));
  }
}

}  // namespace trainer
