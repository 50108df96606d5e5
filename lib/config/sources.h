#pragma once

#include "config/types.h"

/// The entries of data.train and data.validation that are maps, with settings of their own.
namespace trainer {

namespace option_types {

Type<DataConfig> training_files();
Type<DataConfig> validation();

/// A map of names to any values, kept as JSON.
Type<std::string> variables();
/// 2025-01-31, kept as days since 1970.
Type<int64_t> date();
/// auto, a preset or a .jinja file.
Type<std::string> chat_template();

}  // namespace option_types

/// A model has one chat template, so what a source says of it is put into `data`. Sources that disagree are a
/// SettingError.
void share_chat_settings(DataConfig& data);

/// All of `entries` as sources, in order. Neighbouring paths make one, unless some map has a weight: then each is a
/// source, and has the weight 1 by default.
std::vector<DataSource> all_sources(const std::vector<std::string>& entries, const std::vector<DataSource>& maps);

/// How the rows of a source are read: as `data` says, but for its own settings.
DataConfig source_config(const DataConfig& data, const DataSource& source);

}  // namespace trainer
