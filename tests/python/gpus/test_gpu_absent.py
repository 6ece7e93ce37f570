"""With no GPU to be seen, or no CUDA in the build, nothing falls back to the CPU."""

import pytest

import served_models
from program import flags, run, write_json_lines


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_models.save_random(tmp_path_factory.mktemp("random"))


@pytest.mark.parametrize("command", ["generate", "bench", "serve", "train"])
def test_asking_for_a_gpu_is_bad_input(command, folder, tmp_path):
    data = write_json_lines(tmp_path / "rows.jsonl", [{"text": "Hello"}])
    values = {
        "generate": {"prompt": "Hello", "weights": "q4"},
        "bench": {"input_length": 8},
        "serve": {"port": 0},
        "train": {"data": data, "output": tmp_path / "out"},
    }[command]
    arguments = flags(model=folder, device="cuda", **values)
    result = run(command, *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stdout) == (2, "")
    assert "--device cuda" in result.stderr
    assert "--device cpu" in result.stderr
