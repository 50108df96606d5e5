"""Writes, as JSON, what the device is and its best rates at multiplying large matrices."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import linear

# Rows, columns and depth. Small results keep the allocator out of the timing.
CPU_SHAPES = [(1024, 1024, 1024), (2048, 1024, 2048), (1024, 4096, 1024)]
GPU_SHAPES = [(8192, 8192, 8192), (8192, 16384, 4096)]
Gemm = tuple[str, str, Callable[[], object]]  # type, library, and a call that multiplies


def cpu_gemms(rows: torch.Tensor, weight: torch.Tensor, library: str) -> Iterator[Gemm]:
    yield "fp32", library, partial(linear, rows, weight)
    if library == "PyTorch":
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(rows))
        yield "fp32", "oneDNN", partial(torch.ops.mkldnn._linear_pointwise, rows, packed, None, "none", [], "")
        if torch.cpu._is_avx512_bf16_supported():
            yield "bf16", "oneDNN", partial(linear, rows.bfloat16(), weight.bfloat16())


def gpu_gemms(rows: torch.Tensor, weight: torch.Tensor, library: str) -> Iterator[Gemm]:
    yield "bf16", library, partial(linear, rows.bfloat16(), weight.bfloat16())
    if torch.cuda.get_device_capability() >= (8, 9):
        factors, one = (rows.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).t()), rows.new_ones(())
        yield "fp8", library, partial(torch._scaled_mm, *factors, one, one, out_dtype=torch.bfloat16)


def shortest(multiply: Callable[[], object], on_gpu: bool, seconds: float) -> float:
    """Other work on the machine can only lengthen a GEMM, so the shortest is the truest."""
    repeats = 20 if on_gpu else 1
    timings: list[float] = []
    while len(timings) < 2 or sum(timings) < seconds:
        start = time.perf_counter()
        for _ in range(repeats):
            multiply()
        if on_gpu:
            torch.cuda.synchronize()
        timings.append(time.perf_counter() - start)
    return min(timings) / repeats


def main(device: str, library: str, seconds: str, result: str) -> None:
    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"{sys.executable} sees no GPU; set TRAINER_PYTHON to a Python with PyTorch's CUDA build")
    rates = []
    for rows, columns, depth in GPU_SHAPES if on_gpu else CPU_SHAPES:
        factors = torch.randn(rows, depth, device=device), torch.randn(columns, depth, device=device)
        for kind, name, multiply in (gpu_gemms if on_gpu else cpu_gemms)(*factors, library):
            rates.append((kind, name, 2 * rows * columns * depth / shortest(multiply, on_gpu, float(seconds))))
    if on_gpu:
        name, devices = torch.cuda.get_device_name(), torch.cuda.device_count()
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name, devices = f"{model[1] if model else 'CPU'}, {torch.get_num_threads()} cores", 1
    Path(result).write_text(json.dumps({"name": name, "devices": devices, "rates": rates}))


if __name__ == "__main__":
    main(*sys.argv[1:])
