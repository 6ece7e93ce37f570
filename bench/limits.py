"""The machine's limits, and how much of each a piece of work needs."""

import ctypes
import mmap
import os
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from engines import output_of
from shapes import Sizes

READ_BYTES = 2**30
LINE_BYTES = 64
KV_VALUE_BYTES = 2
STATE_VALUE_BYTES = 4
# Streams for each core, and how many lines ahead to prefetch.
READING_STYLES = [(1, 0), (1, 64), (2, 0), (4, 0), (4, 16), (8, 0), (8, 16)]
# Each core's lines divide into pairs for any of those, and its streams do not share cache sets.
LINE_GRANULE = 16 * 1021


class MemoryReader:
    """Reads random bytes in huge pages. A host may back constant pages with a single one."""

    def __init__(self, cores: list[int]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("read_memory.cpp"), f"{folder}/reader.so"
            flags = ("-O3", "-march=native", "-shared", "-fPIC")
            output_of(os.environ.get("CXX", "c++"), *flags, source, "-o", library)
            self._read = ctypes.CDLL(library).read_memory
        self._read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
        self._cores = cores
        self._lines = READ_BYTES // len(cores) // LINE_BYTES // LINE_GRANULE * LINE_GRANULE
        with ThreadPoolExecutor(len(cores)) as pool:
            self._parts = list(pool.map(self._fill_part, cores))

    def _fill_part(self, core: int) -> np.ndarray:
        os.sched_setaffinity(0, {core})
        memory = mmap.mmap(-1, self._lines * LINE_BYTES, mmap.MAP_PRIVATE)
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            memory.madvise(mmap.MADV_HUGEPAGE)
        part = np.frombuffer(memory)
        np.random.default_rng(core).random(out=part)
        return part

    def _seconds_for(self, style: tuple[int, int]) -> float:
        def read(core: int, part: np.ndarray) -> tuple[float, float]:
            os.sched_setaffinity(0, {core})
            start = time.perf_counter()
            self._read(part.ctypes.data, self._lines, *style)
            return start, time.perf_counter()

        with ThreadPoolExecutor(len(self._cores)) as pool:
            starts, ends = zip(*pool.map(read, self._cores, self._parts), strict=True)
        return float(max(ends) - min(starts))

    def bytes_per_s(self) -> float:
        """By whichever style is the fastest just now."""
        size_bytes = len(self._cores) * self._lines * LINE_BYTES
        return size_bytes / min(map(self._seconds_for, READING_STYLES))


class Gemm:
    """oneDNN's bf16 product of a 1B model's MLP, with the weights packed beforehand."""

    TOKENS, INPUTS, OUTPUTS = 512, 2048, 8192

    def __init__(self, threads: int) -> None:
        import torch  # It takes seconds, which only the runs that need it should pay.

        torch.set_num_threads(threads)
        self._operations = torch.ops.mkldnn
        self.is_supported = bool(self._operations._is_mkldnn_bf16_supported())
        if self.is_supported:
            self._inputs = torch.rand(self.TOKENS, self.INPUTS).bfloat16()
            weights = torch.rand(self.OUTPUTS, self.INPUTS).bfloat16()
            self._weights = self._operations._reorder_linear_weight(weights, self.TOKENS)

    def flop_per_s(self) -> float:
        def multiply() -> None:
            self._operations._linear_pointwise(self._inputs, self._weights, None, "none", [], "")

        seconds = min(timeit.repeat(multiply, number=1, repeat=5))
        return 2 * self.TOKENS * self.INPUTS * self.OUTPUTS / seconds


def flop_per_prompt_token(sizes: Sizes, length: int) -> float:
    return 2.0 * sizes.prompt_products(length)


def bytes_per_step(sizes: Sizes, weight_bytes: float, sequences: int, depth: float) -> float:
    """The weights that one token is multiplied by, and each sequence's KV cache and states."""
    read_share = sizes.multiplied_weights / (sizes.multiplied_weights + sizes.idle_weights)
    cache_bytes = sizes.cached_values(depth) * KV_VALUE_BYTES
    state_bytes = sizes.state_values * STATE_VALUE_BYTES
    return read_share * weight_bytes + sequences * (cache_bytes + state_bytes)
