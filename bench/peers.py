"""Times llama.cpp and ik_llama.cpp through their llama-batched-bench or llama-bench."""

import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

from engines import Rates, Workload, output_of

LLAMA = "llama.cpp"
IK = "ik_llama.cpp"

Q8_CACHE = "-ctk q8_0 -ctv q8_0"
# shardlm asks for huge pages. With this, so does the peers' malloc.
HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"

# The settings that did best in a trial of all of them, for short and for long contexts.
BEST_SETTINGS = {
    LLAMA: (["-fa on -kvu -lm none"], ["-fa on -kvu -lm none"]),
    IK: (
        ["-fa on --no-mmap", "-fa on -rtr", "-fa on -rtr -ctk q8_0", f"-fa on -rtr {Q8_CACHE}"],
        ["-fa on -rtr -ctk q8_0", f"-fa on -rtr {Q8_CACHE}", "-fa off -rtr"],
    ),
}
OTHER_SETTINGS = {
    LLAMA: ["-fa on"]
    + [
        f"{flags} -lm none"
        for flags in (
            "-fa off",
            "-fa on -ub 128",
            "-fa on",
            f"-fa on {Q8_CACHE}",
            "-fa on --no-repack",
        )
    ],
    IK: ["-fa on", "-fa on -rtr -ub 128", "-fa on -rtr -mqkv"],
}
LONG_CONTEXT = 2048

# ik_llama.cpp's for a mixture of experts, as llama-bench spells them. It fuses experts by default.
MERGED = "-muge 1 -mqkv 1"
BEST_MIXTURE_SETTINGS = [
    "-fa 1 -rtr 1",
    f"-fa 1 -rtr 1 {Q8_CACHE}",
    f"-fa 1 -rtr 1 {MERGED}",
    f"-fa 1 -rtr 1 {MERGED} {Q8_CACHE}",
]
OTHER_MIXTURE_SETTINGS = [
    "-fa 1",
    "-fa 1 -mmp 0",
    f"-fa 1 -mmp 0 {MERGED} {Q8_CACHE}",
    "-fa 0 -rtr 1",
    "-fa 1 -rtr 1 -fmoe 0",
]

# Prompt length, steps, sequences, cache size, the prompts' time and rate, generation's, and both's.
RESULT_ROW = re.compile(r"^\|" + r" *([\d.]+) *\|" * 10, re.MULTILINE)
SAMPLES = re.compile(r'"samples_ts": (\[.*\])')


@dataclass(frozen=True)
class Peer:
    engine: str
    programs: Path
    settings: str

    @property
    def name(self) -> str:
        return f"{self.engine} {self.settings}"

    def time(
        self, model: Path, workload: Workload, batch_sizes: list[int], threads: int
    ) -> list[Rates]:
        """The program warms up on 16 tokens of its own, and then runs each prompt length given."""
        runs = workload.warm_up + workload.iterations
        # shardlm's first token comes with the prompt, and is no step of generation.
        steps = workload.output_length - 1
        output = output_of(
            *("env", HUGE_PAGES, self.programs / "llama-batched-bench"),
            *("-m", model, "-t", threads, "-tb", threads),
            *("-c", max(batch_sizes) * (workload.input_length + steps)),
            *("-npp", ",".join([str(workload.input_length)] * runs)),
            *("-ntg", steps, "-npl", ",".join(map(str, batch_sizes))),
            *self.settings.split(),
        )
        rows = [[float(cell) for cell in row] for row in RESULT_ROW.findall(output)]
        if [row[2] for row in rows] != batch_sizes * runs:
            raise SystemExit(f"{output[-2000:]}\n{self.name} did not report every run")
        timed = rows[workload.warm_up * len(batch_sizes) :]
        return [
            Rates(*(statistics.median(row[at] for row in timed if row[2] == size) for at in (5, 7)))
            for size in batch_sizes
        ]


class RandomTokenPeer(Peer):
    """ik_llama.cpp's llama-batched-bench repeats one token, so a whole prompt would go to the same
    few experts. Its llama-bench draws tokens at random, as the other engines do."""

    def time(
        self, model: Path, workload: Workload, batch_sizes: list[int], threads: int
    ) -> list[Rates]:
        if batch_sizes != [1]:
            raise SystemExit(f"{self.engine} can time a mixture of experts on one sequence only")
        length, steps = workload.input_length, workload.output_length - 1
        output = output_of(
            *("env", HUGE_PAGES, self.programs / "llama-bench", "-m", model, "-t", threads),
            *("-p", length, "-n", 0, "-gp", f"{length},{steps}"),
            *("-r", workload.warm_up + workload.iterations, "-o", "json"),
            *self.settings.split(),
        )
        # Its log is mixed into the JSON. The prompt's samples come first.
        samples = [json.loads(each)[workload.warm_up :] for each in SAMPLES.findall(output)]
        if [len(each) for each in samples] != [workload.iterations] * 2:
            raise SystemExit(f"{output[-2000:]}\n{self.name} did not report every run")
        return [Rates(*map(statistics.median, samples))]


def peers_for(
    folders: dict[str, Path], workload: Workload, all_settings: bool, is_mixture: bool
) -> list[Peer]:
    peers: list[Peer] = []
    for engine, programs in folders.items():
        if engine == IK and is_mixture:
            chosen = BEST_MIXTURE_SETTINGS + (OTHER_MIXTURE_SETTINGS if all_settings else [])
            peers += [RandomTokenPeer(engine, programs, settings) for settings in chosen]
            continue
        short, long = BEST_SETTINGS[engine]
        chosen = long if workload.input_length >= LONG_CONTEXT else short
        if all_settings:
            chosen = list(dict.fromkeys(short + long + OTHER_SETTINGS[engine]))
        peers += [Peer(engine, programs, settings) for settings in chosen]
    return peers
