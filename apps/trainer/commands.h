#pragma once

#include <CLI/CLI.hpp>

/// Each command is a file of its own, which adds one subcommand with a callback. A callback that returns has succeeded;
/// failure.h says what becomes of an exception.
namespace trainer {

void add_train_command(CLI::App& app);
void add_plan_command(CLI::App& app);
void add_check_command(CLI::App& app);
void add_compare_command(CLI::App& app);
void add_sweep_command(CLI::App& app);
void add_import_command(CLI::App& app);
void add_eval_command(CLI::App& app);
void add_export_command(CLI::App& app);
void add_report_command(CLI::App& app);
void add_generate_command(CLI::App& app);
void add_prepare_command(CLI::App& app);
void add_doctor_command(CLI::App& app);
void add_launch_command(CLI::App& app);
void add_options_command(CLI::App& app);
void add_privacy_command(CLI::App& app);
void add_preview_command(CLI::App& app);
void add_tokenize_command(CLI::App& app);
}  // namespace trainer
