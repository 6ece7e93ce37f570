"""Times shardlm's q8 and q4 weights against its bf16 on one GPU, and prints a table."""

import engines
from gpu import OUTPUT_LENGTH, parse_arguments
from shapes import SHAPES

# For each device: the shape, the prompt's length and the batch sizes. A CPU only tries the script.
PLANS = {
    "cuda": ("Llama-3.1-8B", 512, [1, 4, 16]),
    "cpu": ("SmolLM2-135M", 8, [1]),
}


def main() -> None:
    program, device = parse_arguments(__doc__)
    name, length, batch_sizes = PLANS[device]
    workload = engines.Workload(length, OUTPUT_LENGTH, warm_up=1, iterations=3)

    def rates_with(weights: str) -> list[engines.Rates]:
        flags = ("--device", device, "--weights", weights)
        return engines.time_shardlm(program, SHAPES[name], workload, batch_sizes, *flags)

    print(f"The {name} shape with random weights. Rates are tokens/s.\n")
    engines.print_header(
        "Weights", "Batch x prompt", "Prompt", "Over bf16", "Generation", "Over bf16"
    )
    baselines = rates_with("bf16")
    for weights in ("q8", "q4"):
        for batch_size, ours, bf16 in zip(batch_sizes, rates_with(weights), baselines, strict=True):
            engines.print_row(
                weights,
                f"{batch_size} x {length}",
                f"{ours.prompt:,.0f}",
                f"{ours.prompt / bf16.prompt:.2f}",
                f"{ours.generation:,.0f}",
                f"{ours.generation / bf16.generation:.2f}",
            )


if __name__ == "__main__":
    main()
