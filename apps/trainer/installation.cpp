#include "installation.h"

#include <dlfcn.h>
#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/format.h"
#include "launch/site_network.h"

namespace trainer {
namespace {

fs::path program_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

/// libibverbs looks for its drivers where it was built, unless it is given their paths, up to the last dash.
void name_infiniband_drivers(const fs::path& folder) {
  std::string drivers;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    const std::string path = entry.path();
    drivers += (drivers.empty() ? "" : ":") + path.substr(0, path.rfind('-'));
  }
  if (!drivers.empty()) setenv("RDMAV_DRIVERS", drivers.c_str(), /*replace=*/0);
}

/// Null if no loaded library has it.
template <class Signature>
Signature* loaded(const char* function) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, function));
}

std::string libtorch_version() {
  const auto get = loaded<uint64_t()>("aoti_torch_abi_version");
  if (get == nullptr) return "not loaded by this build";
  return format_text("{}.{}.{}", get() >> 56, get() >> 48 & 0xFF, get() >> 40 & 0xFF);
}

std::string onednn_version() {
  const auto get = loaded<const int*()>("dnnl_version");
  return get == nullptr ? "not loaded by this build" : format_text("{}.{}.{}", get()[0], get()[1], get()[2]);
}

/// The number that one of NVIDIA's functions reports; 0 if it is not loaded or fails.
int nvidia_version(const char* function) {
  const auto get = loaded<int(int*)>(function);
  int version = 0;
  return get != nullptr && get(&version) == 0 ? version : 0;
}

std::string cuda_version() {
  if (loaded<int(int*)>("cudaRuntimeGetVersion") == nullptr) return "not loaded by this build";
  const auto spelt = [](int version) { return format_text("{}.{}", version / 1000, version % 1000 / 10); };
  const int driver = nvidia_version("cudaDriverGetVersion");
  return format_text("{}, with {}", spelt(nvidia_version("cudaRuntimeGetVersion")),
                     driver == 0 ? "no driver" : "a driver for " + spelt(driver));
}

std::string nccl_version() {
  const int version = nvidia_version("ncclGetVersion");
  if (version == 0) return "not loaded by this build";
  return format_text("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace

std::string mpi_version() {
  const auto get = loaded<int(char*, int*)>("MPI_Get_library_version");
  std::array<char, 8192> buffer{};  // the largest MPI_MAX_LIBRARY_VERSION_STRING of any MPI
  int length = 0;
  if (get == nullptr || get(buffer.data(), &length) != 0) return "not loaded by this build";
  const std::string text = buffer.data();
  return text.substr(0, text.find_first_of(",\n"));
}

fs::path mpirun_path() {
  const fs::path beside = program_folder() / "mpirun";
  return fs::exists(beside) ? beside : fs::path(TRAINER_MPIRUN);
}

void complete_environment() {
  if (std::getenv("HOME") == nullptr) {
    if (const passwd* user = getpwuid(getuid())) setenv("HOME", user->pw_dir, /*replace=*/0);
  }
  setenv("PATH", "/usr/local/bin:/usr/bin:/bin", /*replace=*/0);

  const fs::path bundle = program_folder().parent_path();
  if (fs::exists(bundle / "bin/mpirun") && fs::exists(bundle / "share/openmpi")) {
    for (const char* name : {"OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX"}) setenv(name, bundle.c_str(), /*replace=*/1);
    // Only a rank knows whose libibverbs it has.
    if (std::getenv("PMIX_RANK") != nullptr && !is_preloaded("libibverbs.")) {
      name_infiniband_drivers(bundle / "lib/libibverbs");
    }
  }
  // Of the variables that name certificates, this is the last that the hub's client consults.
  if (const fs::path certificates = bundle / "ssl/cacert.pem"; fs::exists(certificates)) {
    setenv("CURL_CA_BUNDLE", certificates.c_str(), /*replace=*/0);
  }
}

std::string version_text() {
  return format_text("trainer {}\nLibTorch: {}\noneDNN: {}\nCUDA: {}\nNCCL: {}\nMPI: {}", TRAINER_VERSION,
                     libtorch_version(), onednn_version(), cuda_version(), nccl_version(), mpi_version());
}

}  // namespace trainer
