# shellcheck shell=bash
# What gpu-bundle.sh and gpu-check.sh must agree on. Sourced, not run.

# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
export bundle=$trainer_root/build-bundle/gpu-check.tar.xz

# A digest of everything that the programs are built from.
source_digest() (
  cd "$trainer_root" &&
    find CMakeLists.txt apps lib tests -type f -regex '.*\(\.cpp\|\.h\|\.cu\|CMakeLists\.txt\)' -print0 |
    LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum
)

# wheel_of PYTHON prints the version of its PyTorch, and then the folder that holds that package.
wheel_of() {
  "$1" -c 'import importlib.metadata as m
d = m.distribution("torch")
print(d.version.split("+")[0], d.locate_file(""))'
}

# link_wheel PACKAGES FOLDER links the libraries of PyTorch, CUDA and NCCL into the folder, except where it has its own.
link_wheel() {
  local library
  for library in "$1"/torch/lib/*.so* "$1"/nvidia/*/lib/*.so*; do
    [[ ! -e $library || -e $2/${library##*/} ]] || ln -s "$library" "$2"
  done
}
