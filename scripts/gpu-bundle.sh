#!/usr/bin/env bash
# Prepares build-bundle/gpu-check.tar.xz for scripts/gpu-check.sh: the trainer and the test programs, built against
# PyTorch's wheel, with Open MPI, their other libraries and compute-sanitizer. It needs a network, but no GPU.
# Usage: scripts/gpu-bundle.sh [-DNAME=VALUE...]
# TRAINER_PYTHON names a Python with the GPU machine's wheel; by default, scripts/packages/wheel.txt is installed.
set -euo pipefail
# shellcheck source=scripts/gpu-common.sh
source "$(dirname "${BASH_SOURCE[0]}")/gpu-common.sh"
most_bytes=64000000

wheel_python() {
  local list=$trainer_root/scripts/packages/wheel.txt venv
  venv=$trainer_cache/envs/wheel-$(sha256sum < "$list" | cut -c1-8)
  if [[ ! -e $venv/.complete ]]; then
    echo "Installing PyTorch's wheel into $venv" >&2
    "$(environment tools)/bin/python" -m venv "$venv" &&
      "$venv/bin/python" -m pip install --quiet --no-compile --requirement "$list" >&2 &&
      touch "$venv/.complete" || return
  fi
  echo "$venv/bin/python"
}

python=${TRAINER_PYTHON:-$(wheel_python)}
wheel=$(wheel_of "$python")
read -r version packages <<< "$wheel"
prefix=$(environment build cuda13)
sanitizer=$(environment sanitizer)
digest=$(source_digest)

# The environment gives the compilers and the small libraries. The wheel gives LibTorch, cuDNN and NCCL.
settings=(-DTRAINER_PARQUET=OFF -DTRAINER_ONEDNN=OFF -DMPIEXEC_EXECUTABLE:STRING=mpirun -DCMAKE_SKIP_RPATH=ON
  -DCMAKE_EXE_LINKER_FLAGS="-Wl,-rpath,'\$ORIGIN/../lib',--allow-shlib-undefined,-rpath-link,$packages/torch/lib"
  -DTORCH_INCLUDE="$packages/torch/include" -DNCCL_INCLUDE="$packages/nvidia/nccl/include"
  -DNCCL_LIBRARY="$packages/nvidia/nccl/lib/libnccl.so.2" -DCMAKE_CUDA_ARCHITECTURES="80-real;90"
  -DCUDNN_INCLUDE="$packages/nvidia/cudnn/include" -DCUDNN_LIBRARY="$packages/nvidia/cudnn/lib/libcudnn.so.9")
for part in c10 c10_cuda torch_cpu torch_cuda; do settings+=("-DTORCH_$part=$packages/torch/lib/lib$part.so"); done
export TRAINER_BUILD=$trainer_root/build-wheel
"$trainer_root/scripts/setup.sh" --cuda13 "${settings[@]}" "$@" all

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$stage"/{lib,libexec,etc,share} "${bundle%/*}"
cp -r "$TRAINER_BUILD"/{bin,mock_driver} "$stage"
cp "$prefix"/bin/{mpirun,prte,prted,xxhsum} "$stage/bin"
ln -s prte "$stage/bin/prterun"
cp "$prefix"/etc/{openmpi,pmix,prte}-mca-params.conf "$stage/etc"
cp -r "$prefix"/share/{openmpi,pmix,prte} "$stage/share"
cp -r "$prefix/lib/pmix" "$stage/lib"

# With the wheel's libraries in place, those that are still found in the environment are the ones to take along.
link_wheel "$packages" "$stage/lib"
LD_LIBRARY_PATH=$stage/lib:$prefix/lib ldd "$stage"/bin/* |
  sed -n "s|^\s*\(.*\) => $prefix/.*|$prefix/lib/\1|p" | sort -u | xargs -d '\n' cp --target-directory "$stage/lib"
find "$stage/lib" -type l -delete
find "$stage"/{bin,lib} -type f -exec "$prefix/bin/x86_64-conda-linux-gnu-strip" --strip-debug {} +

# Open MPI must be told where it has moved to, and that shared memory is the only transport that came along.
mv "$stage/bin/mpirun" "$stage/libexec"
install /dev/stdin "$stage/bin/mpirun" << 'END'
#!/bin/sh
prefix=$(dirname "$(dirname "$(realpath "$0")")")
export OPAL_PREFIX="$prefix" PMIX_PREFIX="$prefix" PRTE_PREFIX="$prefix" OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm
exec "$prefix/libexec/mpirun" "$@"
END
cp -r "$sanitizer/compute-sanitizer" "$stage/sanitizer"
rm -r "$stage"/sanitizer/{docs,include}
echo "$digest" > "$stage/sources"
echo "$version" > "$stage/torch-version"

tar --create --use-compress-program 'xz -2 -T0' --file "$bundle" --directory "$stage" .
bytes=$(stat -c %s "$bundle")
echo "$bundle has $((bytes / 1000000)) MB, for PyTorch $version."
((bytes < most_bytes)) || { echo "That is over the limit of $((most_bytes / 1000000)) MB." >&2 && exit 1; }
