#pragma once

#include "readers/rows.h"

/// The one entry to the module that links Arrow. The caller owns the reader. It and the reader throw std::exception.
extern "C" trainer::RowReader* trainer_open_parquet(const trainer::fs::path& path, const trainer::WantedFields& wanted);
