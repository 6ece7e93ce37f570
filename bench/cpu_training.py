"""Times training by shardlm and by PyTorch on gloo in turn, with a core for each rank."""

import argparse
import json
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import engines
import torch
import torch_engine
import trainers
from shapes import SHAPES
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from trainers import Step

WARM_UP = 2
PEERS = {"ddp": "DDP", "zero1": "DDP", "fsdp": "FSDP2"}


def wrap(model: Any, strategy: str, arguments: argparse.Namespace) -> Any:
    if PEERS[strategy] == "DDP":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (arguments.ranks,))
    dtype = torch_engine.DTYPES[arguments.peer_precision]
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def run_rank(
    rank: int, strategy: str, batch: Any, folder: Path, arguments: argparse.Namespace
) -> None:
    steps, ranks = WARM_UP + arguments.steps, arguments.ranks
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=ranks
    )
    model = wrap(trainers.load_for_training(folder.parent, "cpu"), strategy, arguments)
    autocast = PEERS[strategy] == "DDP" and arguments.peer_precision == "bf16"
    done = trainers.train_pytorch(model, batch[rank::ranks], steps, autocast)
    (folder / f"{rank}.json").write_text(json.dumps([vars(step) for step in done]))
    torch.distributed.destroy_process_group()


def train_on_gloo(
    model: Path, batch: Any, strategy: str, arguments: argparse.Namespace
) -> list[Step]:
    ranks = arguments.ranks
    with tempfile.TemporaryDirectory(dir=model) as directory:
        folder = Path(directory)
        spawn: Any = torch.multiprocessing.spawn
        peer = trainers.peer_environment(arguments.isa)
        with mock.patch.dict(os.environ, peer, GLOO_SOCKET_IFNAME="lo"):
            spawn(run_rank, (strategy, batch, folder, arguments), ranks)
        by_rank = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return [
        Step(
            statistics.mean(each["seconds"] for each in step),
            statistics.mean(each["loss"] for each in step),
            max(each["peak_mb"] for each in step),
        )
        for step in zip(*by_rank, strict=True)
    ]


def compare(strategy: str, model: Path, batch: Any, arguments: argparse.Namespace) -> None:
    steps, ranks = WARM_UP + arguments.steps, arguments.ranks
    flags = ("--strategy", strategy, "--ranks", str(ranks), "--threads", "1")
    isa = ("--isa", arguments.isa) if arguments.isa else ()
    runs = defaultdict(list)
    for _ in range(arguments.rounds):
        runs["ours"].append(
            trainers.train_shardlm(arguments.program, model, batch, steps, *flags, *isa)
        )
        runs["theirs"].append(train_on_gloo(model, batch, strategy, arguments))
    rates = [[trainers.tokens_per_s(batch, run[WARM_UP:]) for run in runs[side]] for side in runs]
    ours_mb, theirs_mb = (statistics.median(run[-1].peak_mb for run in runs[side]) for side in runs)
    engines.print_row(
        f"{strategy} and {PEERS[strategy]}",
        *engines.compare(*rates),
        f"{ours_mb:,.0f}",
        f"{theirs_mb:,.0f}",
        f"{ours_mb / theirs_mb:.0%}",
        " and ".join(f"{runs[side][0][-1].loss:.3f}" for side in runs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/shardlm"))
    parser.add_argument("--shape", choices=SHAPES, default="SmolLM2-135M")
    parser.add_argument("--strategies", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3, help="timed, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    trainers.add_arithmetic_flags(parser)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    shape = SHAPES[arguments.shape]
    batch = torch.randint(shape["vocab_size"], (arguments.rows, arguments.length))
    print(
        f"{arguments.shape}, {arguments.rows} x {arguments.length} tokens a step on "
        f"{arguments.ranks} ranks; PyTorch {torch.__version__}.\n"
    )
    speed = ("Tokens/s", "PyTorch", "Ratio (least to most)")
    engines.print_header("Strategy", *speed, "MiB a rank", "PyTorch", "Share", "Last losses")
    with tempfile.TemporaryDirectory() as model:
        torch_engine.build_transformers(shape, "bf16", "cpu").save_pretrained(model)
        for strategy in arguments.strategies:
            compare(strategy, Path(model), batch, arguments)


if __name__ == "__main__":
    main()
