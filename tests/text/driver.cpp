// Opens lib/text to the Python tests and the benchmark, which hold the oracles.
// Usage: text_driver TOKENIZER check [FOLDER_TO_SAVE_IN] | text_driver TOKENIZER time THREADS
// The documents come on standard input, as a JSON array of strings. The answer is one JSON object.

#include <atomic>
#include <chrono>
#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "text/tokenizer.h"

namespace {

using namespace trainer;
using nlohmann::json;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

/// Streams a document: offers `safe_cut` a few more bytes each time, and takes every cut.
json encode_in_pieces(const Tokenizer& tokenizer, Tokenizer::Encoder& encoder, std::string_view text) {
  std::vector<int32_t> ids;
  std::vector<size_t> cuts;
  size_t done = 0;
  const auto append = [&](size_t size) {
    encoder.append(text.substr(done, size), ids, done == 0 ? Piece::first : Piece::continuation);
    done += size;
  };
  for (size_t end = 0; end < text.size(); end += 1 + (end - done) / 4) {
    if (const size_t cut = tokenizer.safe_cut(text.substr(done, end - done))) {
      append(cut);
      cuts.push_back(done);
    }
  }
  append(text.size() - done);
  return {{"ids", ids}, {"cuts", cuts}};
}

json check(const Tokenizer& tokenizer, const std::vector<std::string>& documents) {
  json answer{{"size", tokenizer.size()}, {"bos", tokenizer.bos().value_or(-1)}, {"eos", tokenizer.eos().value_or(-1)}};
  Tokenizer::Encoder encoder(tokenizer);
  for (const std::string& document : documents) {
    std::vector<int32_t> ids;
    encoder.append(document, ids);
    answer["ids"].push_back(ids);
    answer["decoded"].push_back(tokenizer.decode(ids));
    answer["pieces"].push_back(encode_in_pieces(tokenizer, encoder, document));
  }
  return answer;
}

json time(const Tokenizer& tokenizer, const std::vector<std::string>& documents, int threads) {
  std::vector<std::vector<int32_t>> ids(documents.size());
  std::atomic<size_t> next = 0;
  const std::clock_t cpu_start = std::clock();
  const auto start = Clock::now();
  {
    std::vector<std::jthread> workers(threads);
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        Tokenizer::Encoder encoder(tokenizer);
        for (size_t i = next++; i < documents.size(); i = next++) encoder.append(documents[i], ids[i]);
      });
    }
  }
  const double seconds = seconds_since(start);
  const double cpu_seconds = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
  return {{"seconds", seconds}, {"cpu_seconds", cpu_seconds}, {"ids", ids}};
}

}  // namespace

int main(int count, char** values) try {
  const std::vector<std::string> arguments(values + 1, values + count);
  const auto documents = json::parse(stdin).get<std::vector<std::string>>();
  const auto start = Clock::now();
  const Tokenizer tokenizer = arguments.at(0) == "bytes" ? Tokenizer::bytes() : Tokenizer::load(arguments[0]);
  const double load_seconds = seconds_since(start);
  const bool timed = arguments.at(1) == "time";
  json answer = timed ? time(tokenizer, documents, std::stoi(arguments.at(2))) : check(tokenizer, documents);
  answer["load_seconds"] = load_seconds;
  if (!timed && arguments.size() > 2) tokenizer.save(arguments[2]);
  std::cout << answer.dump(-1, ' ', false, json::error_handler_t::replace) << '\n';
} catch (const InputError& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
