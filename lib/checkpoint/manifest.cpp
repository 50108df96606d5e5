#include "checkpoint/manifest.h"

#include <nlohmann/json.hpp>

namespace trainer {
namespace {

using Json = nlohmann::ordered_json;

/// Version 1 differs only in that all its tensors are fp32.
constexpr int format_version = 2;
constexpr const char* checksum_name = "checkpoint.xxh3";

void write_synced(const fs::path& path, std::string_view text) {
  CheckedWriter writer(path);
  writer.append(text);
  writer.finish();
}

std::string read_present(const fs::path& path) {
  if (!fs::exists(path)) throw DamageError("{} is missing", path.string());
  return read_text(path);
}

std::string read_verified(const fs::path& path, std::string_view expected) {
  std::string text = read_present(path);
  if (checksum(text) != expected) throw DamageError("{} fails its checksum", path.string());
  return text;
}

}  // namespace

void write_manifest(const fs::path& folder, const CheckpointInfo& info, std::span<const Checksums> parts) {
  Json json{{"format", format_version},
            {"step", info.step},
            {"updates", info.state.updates},
            {"skipped_steps", info.skipped_steps},
            {"loss_scale", info.state.loss_scale},
            {"updates_at_this_scale", info.state.updates_at_this_scale},
            {"validation_loss", info.validation_loss ? Json(*info.validation_loss) : Json()},
            {"config_checksum", checksum(info.config)},
            {"run", info.notes}};
  for (const Checksums& part : parts) json["parts"].push_back({{"bytes", part.bytes}, {"checksums", part.blocks}});
  const std::string text = json.dump(1) + '\n';
  write_synced(folder / Manifest::config_name, info.config);
  write_synced(folder / Manifest::file_name, text);
  write_synced(folder / checksum_name, checksum(text));
}

Manifest read_manifest(const fs::path& folder) try {
  const Json json = Json::parse(read_verified(folder / Manifest::file_name, read_present(folder / checksum_name)));
  if (json.at("format") != format_version && json.at("format") != 1) {
    throw InputError("{} is a checkpoint of format {}, and this trainer reads up to {}; use the trainer that wrote it",
                     folder.string(), json.at("format").dump(), format_version);
  }
  Manifest manifest;
  CheckpointInfo& info = manifest.info;
  json.at("step").get_to(info.step);
  json.at("updates").get_to(info.state.updates);
  json.at("skipped_steps").get_to(info.skipped_steps);
  json.at("loss_scale").get_to(info.state.loss_scale);
  json.at("updates_at_this_scale").get_to(info.state.updates_at_this_scale);
  if (const Json& loss = json.at("validation_loss"); !loss.is_null()) info.validation_loss = loss.get<double>();
  info.config = read_verified(folder / Manifest::config_name, json.at("config_checksum").get<std::string>());
  json.at("run").get_to(info.notes);
  for (int rank = 0; const Json& part : json.at("parts")) {
    manifest.parts.push_back({folder / part_name(rank++), {part.at("bytes"), part.at("checksums")}});
  }
  return manifest;
} catch (const Json::exception& error) {
  throw DamageError("{} is not a checkpoint's manifest: {}", (folder / Manifest::file_name).string(), error.what());
}

std::string part_name(int rank) { return format_text("part-{:05}.safetensors", rank); }

std::string saved_name(Field field, const ParamSpec& spec) {
  const char* kind = field == Field::master ? "master" : field == Field::first_moment ? "moment1" : "moment2";
  return format_text("{}/{}", kind, spec.name());
}

}  // namespace trainer
