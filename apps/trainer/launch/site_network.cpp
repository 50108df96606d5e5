#include "launch/site_network.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <sstream>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace trainer {
namespace {

constexpr const char* libfabric = "libfabric.so.1";

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// The names under which NCCL looks for a network plugin, with colons between them.
std::string plugin_names() {
  // A site may choose the second in nccl.conf.
  if (std::getenv("NCCL_NET_PLUGIN") == nullptr) return "libnccl-net.so:libnccl-net-ofi.so";
  std::string names;
  std::istringstream chosen(variable("NCCL_NET_PLUGIN"));
  for (std::string name; getline(chosen, name, ',');) names += format_text("{0}:libnccl-net-{0}.so:", name);
  return names;
}

/// The path of each library that `plugins` would load in a program other than ours, by name. This is what ldd does:
/// the dynamic loader lists them and runs nothing.
std::map<std::string, fs::path> libraries_of(const std::string& plugins) {
  const std::string preload = "LD_PRELOAD=" + plugins;
  const std::string search = "LD_LIBRARY_PATH=" + variable("LD_LIBRARY_PATH");
  const std::array<const char*, 4> environment{"LD_TRACE_LOADED_OBJECTS=1", preload.c_str(), search.c_str(), nullptr};
  const std::array<const char*, 4> arguments{"sh", "-c", "", nullptr};
  std::array<int, 2> output{};
  if (pipe2(output.data(), O_CLOEXEC) != 0) throw Error("cannot make a pipe: {}", std::strerror(errno));
  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  posix_spawn_file_actions_adddup2(&streams, output[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&streams, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int failure = posix_spawn(&child, "/bin/sh", &streams, nullptr, const_cast<char* const*>(arguments.data()),
                                  const_cast<char* const*>(environment.data()));
  posix_spawn_file_actions_destroy(&streams);
  close(output[1]);
  std::string listing;
  std::array<char, 4096> buffer{};
  for (ssize_t count = 0; (count = read(output[0], buffer.data(), buffer.size())) > 0;) {
    listing.append(buffer.data(), count);
  }
  close(output[0]);
  if (failure == 0) waitpid(child, nullptr, 0);

  std::map<std::string, fs::path> paths;
  std::istringstream lines(listing);
  for (std::string line, name, arrow, path; getline(lines, line);) {
    if (std::istringstream(line) >> name >> arrow >> path && path.starts_with('/')) paths[name] = path;
  }
  return paths;
}

/// Empty if it is not loaded.
fs::path loaded_path(const char* library) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  const link_map* loaded = nullptr;
  return handle != nullptr && dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0 ? loaded->l_name : "";
}

}  // namespace

bool is_preloaded(const char* library) { return variable("LD_PRELOAD").find(library) != std::string::npos; }

void restart_with_site_libfabric(std::span<const std::string> arguments) {
  const bool may_use_nccl = std::getenv("PMIX_RANK") != nullptr && dlsym(RTLD_DEFAULT, "ncclGetVersion") != nullptr;
  const fs::path ours = loaded_path(libfabric);
  if (!may_use_nccl || ours.empty() || is_preloaded("libfabric.")) return;
  const auto theirs = libraries_of(plugin_names());
  if (!theirs.contains(libfabric) || fs::equivalent(theirs.at(libfabric), ours)) return;

  std::string preload = variable("LD_PRELOAD");
  // The libraries of rdma-core call each other's private functions, so all must come from one release.
  for (const char* name : {libfabric, "libefa.so.1", "libibverbs.so.1", "librdmacm.so.1"}) {
    if (theirs.contains(name)) preload += (preload.empty() ? "" : ":") + theirs.at(name).string();
  }
  setenv("LD_PRELOAD", preload.c_str(), /*replace=*/1);
  const fs::path program = fs::read_symlink("/proc/self/exe");
  std::vector<const char*> words{program.c_str()};
  for (const std::string& argument : arguments) words.push_back(argument.c_str());
  words.push_back(nullptr);
  execv(program.c_str(), const_cast<char* const*>(words.data()));
  throw Error("cannot start {} with {}: {}", program.string(), preload, std::strerror(errno));
}

}  // namespace trainer
