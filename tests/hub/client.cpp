// Lets the Python tests call Repository. Prints one line for each result.
// Usage: hub_client model|dataset allowed|cache_only ID REVISION [commit | weights | find=NAME | get=NAME |
// list=GLOB]...

#include <cstdio>
#include <vector>

#include "base/error.h"
#include "hub/repository.h"

using namespace trainer;

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto repository = Repository::open(words.at(2), words.at(3),
                                           words[0] == "model" ? Repository::Kind::model : Repository::Kind::dataset,
                                           words[1] == "allowed" ? Network::allowed : Network::cache_only);
  for (const std::string& call : std::span(words).subspan(4)) {
    const std::string argument = call.substr(call.find('=') + 1);
    if (call == "commit") std::puts(repository.commit().c_str());
    if (call == "weights") std::puts(repository.fetch_weights().c_str());
    if (call.starts_with("find=")) std::puts(repository.find(argument).value_or("absent").c_str());
    if (call.starts_with("get=")) std::puts(repository.get(argument).c_str());
    if (call.starts_with("list=")) {
      for (const std::string& name : repository.list(argument)) std::puts(name.c_str());
    }
  }
} catch (const InputError& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
