"""One turn of every engine at a piece of work, with the machine's limits measured beside it."""

import functools
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import engines
import first_token
import gguf_files
import limits
import peers
from engines import Rates, Workload
from ratios import OURS, Row
from shapes import Config, sizes_of

BATCH_SIZES = [4, 16]


@dataclass(frozen=True)
class Case:
    work: str
    shape: str
    config: Config = field(compare=False)
    weights: str
    workload: Workload

    def __str__(self) -> str:
        return f"{self.work}, {self.shape}, {self.weights}"


def take_turns[Result](
    turns: dict[str, Callable[[], Result]], backwards: bool
) -> dict[str, Result]:
    """Every other round goes backwards, so that a drift in the machine's speed favours nobody."""
    return {name: turns[name]() for name in (reversed(turns) if backwards else turns)}


@functools.cache
def weight_bytes(program: Path, case: Case) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(case.config))
        flags = ("--model", folder, "--weights", case.weights, "--json")
        plan = engines.output_of(program, "plan", *flags)
    return float(json.loads(plan)["ranks"][0]["weights_mb"] * 2**20)


@dataclass
class Bench:
    program: Path
    isa: str | None
    cores: list[int]
    peer_folders: dict[str, Path]
    all_settings: bool
    cache: Path
    rows: list[Row] = field(default_factory=list)
    measured_limits: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def write_models(self, case: Case) -> None:
        """The files that a case reads, unless the cache has them."""
        if case.work == "start":
            self._folder_for(case)
        elif case.work != "ranks":
            for engine in self.peer_folders:
                self._file_for(case, engine)

    def run(self, case: Case, backwards: bool) -> None:
        if case.work == "ranks":
            self._run_ranks(case, backwards)
        elif case.work == "start":
            self._run_start(case, self._folder_for(case), backwards)
        else:
            self._run_peers(case, backwards)

    def _folder_for(self, case: Case) -> Path:
        return first_token.random_folder(self.cache, case.shape, case.config)

    def _file_for(self, case: Case, engine: str) -> Path:
        may_join = engine == peers.LLAMA
        return gguf_files.random_file(self.cache, case.shape, case.config, case.weights, may_join)

    def _row(self, case: Case, work: str, unit: str = "tokens/s") -> Row:
        for row in self.rows:
            if (row.shape, row.weights, row.work) == (case.shape, case.weights, work):
                return row
        self.rows.append(Row(case.shape, case.weights, work, unit))
        return self.rows[-1]

    def _flags(self, case: Case, ranks: int = 1) -> list[str]:
        cut = ["--ranks", str(ranks), "--threads", str(len(self.cores) // ranks)]
        return ["--weights", case.weights, *cut, *(["--isa", self.isa] if self.isa else [])]

    def _time_ours(self, case: Case, batch_sizes: list[int], ranks: int = 1) -> list[Rates]:
        config, flags = case.config, self._flags(case, ranks)
        return engines.time_shardlm(self.program, config, case.workload, batch_sizes, *flags)

    @functools.cached_property
    def _reader(self) -> limits.MemoryReader:
        return limits.MemoryReader(self.cores)

    @functools.cached_property
    def _gemm(self) -> limits.Gemm:
        return limits.Gemm(len(self.cores))

    def _time_ours_beside_limits(self, case: Case, batch_sizes: list[int]) -> list[Rates]:
        """The limits drift as well, so each share is of a measurement from the same seconds."""
        sizes, workload = sizes_of(case.config), case.workload
        has_gemm = case.weights == "bf16" and case.work != "batches" and self._gemm.is_supported
        flop_per_s = self._gemm.flop_per_s() if has_gemm else None
        all_rates = self._time_ours(case, batch_sizes)
        bytes_per_s = self._reader.bytes_per_s()

        self.measured_limits["Read bandwidth, GB/s"].append(bytes_per_s / 1e9)
        if flop_per_s:
            self.measured_limits["oneDNN's bf16 GEMM, GFLOP/s"].append(flop_per_s / 1e9)
            flop = limits.flop_per_prompt_token(sizes, workload.input_length)
            row = self._row(case, prompt_label(case))
            row.limit = "GEMM"
            row.shares_of_limit.append(flop * all_rates[0].prompt / flop_per_s)
        weights = weight_bytes(self.program, case)
        depth = workload.input_length + workload.output_length / 2
        for size, rates in zip(batch_sizes, all_rates, strict=True):
            step_bytes = limits.bytes_per_step(sizes, weights, size, depth)
            row = self._row(case, generation_label(case, size))
            row.limit = "bandwidth"
            row.shares_of_limit.append(step_bytes * rates.generation / size / bytes_per_s)
        return all_rates

    def _run_peers(self, case: Case, backwards: bool) -> None:
        batch_sizes = BATCH_SIZES if case.work == "batches" else [1]
        prompts = None if case.work == "batches" else self._row(case, prompt_label(case))
        turns: dict[str, Callable[[], list[Rates]]] = {
            OURS: lambda: self._time_ours_beside_limits(case, batch_sizes)
        }
        is_mixture = sizes_of(case.config).experts > 0
        for peer in peers.peers_for(
            self.peer_folders, case.workload, self.all_settings, is_mixture
        ):
            model = self._file_for(case, peer.engine)
            arguments = (model, case.workload, batch_sizes, len(self.cores))
            turns[peer.name] = functools.partial(peer.time, *arguments)
        for engine, all_rates in take_turns(turns, backwards).items():
            if prompts:
                prompts.by_engine[engine].append(all_rates[0].prompt)
            for size, rates in zip(batch_sizes, all_rates, strict=True):
                row = self._row(case, generation_label(case, size))
                row.by_engine[engine].append(rates.generation)

    def _run_ranks(self, case: Case, backwards: bool) -> None:
        count = len(self.cores)
        turns: dict[str, Callable[[], list[Rates]]] = {
            OURS: lambda: self._time_ours(case, [1], count),
            f"1 rank x {count} threads": lambda: self._time_ours(case, [1]),
        }
        cut = f"{count} ranks x 1 thread"
        for engine, [rates] in take_turns(turns, backwards).items():
            self._row(case, f"prompt, {cut}").by_engine[engine].append(rates.prompt)
            self._row(case, f"generation, {cut}").by_engine[engine].append(rates.generation)

    def _run_start(self, case: Case, folder: Path, backwards: bool) -> None:
        first_token.read_into_page_cache(folder)
        turns: dict[str, Callable[[], tuple[float, float]]] = {
            OURS: lambda: (first_token.time_shardlm(self.program, folder, *self._flags(case)),) * 2,
            "transformers, bf16": lambda: first_token.time_transformers(folder, len(self.cores)),
        }
        works = ("start to first token", "the same, not counting Python's imports")
        for engine, times in take_turns(turns, backwards).items():
            for work, seconds in zip(works, times, strict=True):
                self._row(case, work, "s").by_engine[engine].append(seconds)


def prompt_label(case: Case) -> str:
    return f"prompt of {case.workload.input_length:,}"


def generation_label(case: Case, batch_size: int) -> str:
    if batch_size > 1:
        return f"generation, {batch_size} sequences"
    return f"generation after {case.workload.input_length:,}"
