#include "commands.h"
#include "program.h"

namespace trainer {
namespace {

void add_commands(CLI::App& app) {
  add_train_command(app);
  add_plan_command(app);
  add_compare_command(app);
  add_sweep_command(app);
  add_import_command(app);
  add_check_command(app);
  add_options_command(app);
  add_prepare_command(app);
  add_eval_command(app);
  add_generate_command(app);
  add_export_command(app);
  add_report_command(app);
  add_preview_command(app);
  add_tokenize_command(app);
  add_privacy_command(app);
  add_launch_command(app);
  add_doctor_command(app);
}

}  // namespace
}  // namespace trainer

int main(int argc, char** argv) { return trainer::run_program({argv + 1, argv + argc}, trainer::add_commands); }
