#include <array>
#include <charconv>
#include <iostream>

#include "commands.h"
#include "config/options.h"
#include "data/tokenizer_source.h"
#include "readers/sources.h"
#include "token_cache/encode.h"

namespace trainer {
namespace {

/// Prints one JSON array a document. `in_document` carries an open array over to the next run.
void print(const TokenRun& run, bool& in_document) {
  std::string text;
  auto end = run.ends.begin();
  for (int64_t i = 0;; ++i) {
    for (; end != run.ends.end() && *end == i; ++end) {
      text += in_document ? "]\n" : "[]\n";
      in_document = false;
    }
    if (i == std::ssize(run.tokens)) break;
    std::array<char, 16> item{in_document ? ',' : '['};
    text.append(item.data(), std::to_chars(&item[1], &item.back(), run.tokens[i]).ptr);
    in_document = true;
  }
  if (!(std::cout << text << std::flush)) throw Error("cannot write to standard output");
}

}  // namespace

void add_tokenize_command(CLI::App& app) {
  CLI::App* command = app.add_subcommand("tokenize", "Prints each document's token ids, as one JSON array a line");
  CLI::Option* source = command->add_option("--tokenizer", "A file, a folder, a hub id, or bytes")->required();
  CLI::Option* field = command->add_option("--text-field", "The field that holds the text")->default_val("text");
  CLI::Option* format = command->add_option("--format", "How the files are read, as data.format")->default_val("auto");
  CLI::Option* files = command->add_option("files", "Data files, as in data.train")->required();
  files->take_all()->expected(1, -1)->allow_extra_args();
  command->callback([=] {
    const auto paths = find_data_files("files", files->as<std::vector<std::string>>(), Network::allowed);
    const Tokenizer tokenizer = open_tokenizer(source->as<std::string>());
    RunConfig config{.data = {.text_field = field->as<std::string>(), .append_eos = false}};
    const Option& option = *find_option("data.format");
    if (!option.type.read({.kind = Yaml::Kind::scalar, .text = format->as<std::string>()}, config)) {
      throw InputError("--format is {}; it must be {}", format->as<std::string>(), option.type.expects);
    }
    const Encoding encoding{.config = config.data, .tokenizer = [&] { return Tokenizer(tokenizer); }, .add_bos = false};
    bool in_document = false;
    Remarks remarks;
    encode_files(paths, encoding, [&](const TokenRun& run) {
      print(run, in_document);
      remarks += run.remarks;
    });
    remarks.log("files");
  });
}

}  // namespace trainer
