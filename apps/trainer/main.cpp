#include <CLI/CLI.hpp>

int main(int argc, char** argv) {
  CLI::App app("Fine-tunes large language models.");
  app.set_version_flag("--version", TRAINER_VERSION);
  CLI11_PARSE(app, argc, argv);
}
