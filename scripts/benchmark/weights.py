"""Times the reading of weights from the page cache, on one core. Needs `scripts/setup.sh weights_probe`."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import torch

PROBE = Path(os.environ.get("TRAINER_BUILD", Path(__file__).resolve().parents[2] / "build")) / "bin/weights_probe"
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SLICE = 1 << 22


def seconds_to_read(folder: str, read_as: str) -> float:
    start = time.perf_counter()
    subprocess.run([PROBE, folder, "-", read_as, str(SLICE), str(1 << 40)], check=True)
    return time.perf_counter() - start


def main() -> None:
    matrix = torch.randn(4096, 16384) * 0.02
    cases = {name: matrix.to(dtype) for name, dtype in TYPES.items()} | {"fp32, transposed": matrix.T}
    print(f"{'GB/s of file, read as':22}", *(f"{name:>6}" for name in TYPES))
    with tempfile.TemporaryDirectory() as folder:
        for name, tensor in cases.items():
            torch.save({"weight": tensor}, Path(folder) / "pytorch_model.bin")
            best = [min(seconds_to_read(folder, read_as) for _ in range(3)) for read_as in TYPES]
            print(f"{name:22}", *(f"{tensor.nbytes / seconds / 1e9:6.2f}" for seconds in best))


if __name__ == "__main__":
    main()
