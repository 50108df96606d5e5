#include <dlfcn.h>

#include "base/error.h"
#include "readers/parquet/module.h"

namespace trainer {
namespace {

/// The module stays loaded: Arrow cannot be unloaded safely.
decltype(&trainer_open_parquet) load_module(const fs::path& for_file) {
  const fs::path path = fs::read_symlink("/proc/self/exe").parent_path() / "libtrainer_parquet.so";
  if (!fs::exists(path)) {
    throw InputError("{} is Parquet, which needs {}; build with TRAINER_PARQUET=ON, or convert the file to JSON Lines",
                     for_file.string(), path.string());
  }
  void* module = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module != nullptr ? ::dlsym(module, "trainer_open_parquet") : nullptr;
  if (entry == nullptr) throw Error("cannot load the Parquet reader: {}", ::dlerror());
  return reinterpret_cast<decltype(&trainer_open_parquet)>(entry);
}

/// Puts the file's name to what the module throws.
class ParquetReader final : public RowReader {
 public:
  ParquetReader(fs::path path, WantedFields wanted)
      : path_(std::move(path)), wanted_(std::move(wanted)), open_(load_module(path_)) {}

  std::optional<Row> next() override {
    try {
      if (!reader_) reader_.reset(open_(path_, wanted_));
      return reader_->next();
    } catch (const std::exception& error) {
      throw InputError("cannot read {} as Parquet: {}", path_.string(), error.what());
    }
  }

 private:
  fs::path path_;
  WantedFields wanted_;
  decltype(&trainer_open_parquet) open_;
  std::unique_ptr<RowReader> reader_;
};

}  // namespace

std::unique_ptr<RowReader> open_parquet(const fs::path& path, const WantedFields& wanted) {
  return std::make_unique<ParquetReader>(path, wanted);
}

}  // namespace trainer
