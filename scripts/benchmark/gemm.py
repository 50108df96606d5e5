"""Prints, as JSON, what the device is and its best rate at multiplying large matrices."""

import importlib.metadata
import json
import re
import sys
import time
from pathlib import Path

import torch


def best_rate(rows: torch.Tensor, weight: torch.Tensor) -> float:
    """FLOP/s of the fastest among a second's batches of products."""
    repeats = 20 if rows.is_cuda else 1
    timings: list[float] = []
    while len(timings) < 3 or sum(timings) < 1:
        start = time.perf_counter()
        for _ in range(repeats):
            torch.nn.functional.linear(rows, weight)
        if rows.is_cuda:
            torch.cuda.synchronize()
        timings.append(time.perf_counter() - start)
    return float(2 * rows.shape[0] * weight.shape[0] * weight.shape[1] * repeats / min(timings))


def main() -> None:
    if sys.argv[1] == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"{sys.executable} sees no GPU; set TRAINER_PYTHON to a Python with PyTorch's CUDA build")
        rows, weight = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
        name, devices, rate = torch.cuda.get_device_name(), torch.cuda.device_count(), best_rate(rows, weight)
    else:
        rows, weight = torch.randn(2048, 1024), torch.randn(4096, 1024)
        # MKL is ahead on some processors and oneDNN on others.
        rate = max(best_rate(rows, weight), best_rate(rows.to_mkldnn(), weight.to_mkldnn()))
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name, devices = f"{model[1] if model else 'CPU'}, {torch.get_num_threads()} cores", 1
    versions = f"PyTorch {torch.__version__}, Transformers {importlib.metadata.version('transformers')}"
    print(json.dumps({"name": name, "devices": devices, "gemm_flops": rate, "versions": versions}))


if __name__ == "__main__":
    main()
