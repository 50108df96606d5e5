#include "train/profiling.h"

#include <numeric>

#include "base/log.h"
#include "train/executor.h"
#include "train/profile_text.h"

namespace trainer {
namespace {

/// Each rank writes its own stretch of the file.
void write_trace(const Profile& profile, const Ranks& ranks, const fs::path& path) {
  const std::string text = (ranks.leads() ? "{\"traceEvents\":[\n" : ",\n") + trace_events(profile, ranks.rank()) +
                           (ranks.rank() == ranks.size() - 1 ? "\n]}\n" : "");
  std::vector<int64_t> sizes(ranks.size());
  sizes[ranks.rank()] = std::ssize(text);
  sizes = ranks.largest(sizes);
  const fs::path temporary = ranks.broadcast(temporary_beside(path));
  ranks.together([&] {
    const File file(temporary, File::Mode::write);
    file.write(std::reduce(sizes.begin(), sizes.begin() + ranks.rank()), text.data(), std::ssize(text));
    file.sync();
  });
  ranks.together([&] {
    if (ranks.leads()) publish(temporary, path);
  });
}

}  // namespace

void profile_step(Profiler& profiler, const Ranks& ranks, const fs::path& folder, int64_t step,
                  const std::function<void()>& queue) {
  // The ranks start together, each with nothing left to do.
  profiler.measure([] {});
  ranks.barrier();
  const Profile profile = profiler.measure(queue);
  const fs::path path = folder / "profile.json";
  write_trace(profile, ranks, path);
  std::string shares;
  for (const std::string& line : ranks.gather(std::format("Rank {}: {}\n", ranks.rank(), stream_shares(profile))))
    shares += line;
  log::info("Step {} took {:.1f} ms on rank 0.\n\n{}\n{}The trace is in {}.", step, 1e3 * profile.seconds,
            profile_tables(profile), shares, path.string());
}

std::string rehearsed_profile(const Recipe& recipe, const Layout& layout, const Hardware& hardware) {
  const Blueprint blueprint(recipe, layout, 0);
  DryDevice device(hardware.kind, speeds_of(hardware, recipe.type, layout.placement.offload_folder.has_value()));
  Profiler profiler(device);
  const Mesh mesh = open_dry_mesh(0, layout.mesh, hardware.ranks_per_host);
  Executor executor(blueprint, device, mesh, Kernels(device));

  std::vector<int32_t> ids(recipe.sequence_length);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<Sequence> sequences(layout.micro_batch_size, {ids, ids, {0}});
  std::vector<int32_t> words(batch_words(blueprint.micro_batch_tokens));
  const BatchMemory memory{words.data(), reinterpret_cast<int32_t*>(dry_address(0))};
  const std::vector<Batch> batches(blueprint.micro_batches, pack_batch(sequences, 0, 0, blueprint.token_share, memory));
  executor.arena().begin_rehearsal();
  return "FLOPs and bytes are counted. Times are estimates from the device's published rates, not measurements.\n\n" +
         profile_tables(profiler.measure([&] { executor.run({.batches = batches, .late = Work::Late{}}); }));
}

}  // namespace trainer
