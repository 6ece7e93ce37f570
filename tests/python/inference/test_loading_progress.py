"""What a terminal shows while a model loads."""

import re

import pytest

from program import SHARDLM, flags, write_json_lines
from terminal import CTRL_C, on_terminal, visible_lines

# Nothing shows in the first half second, so the load is made to take several.
SLOW = {"weights": "q4", "threads": 1, "isa": "portable"}
BAR = r"([A-Z][a-z ]+) \[[= ]{20}\] (\d+)%"


def test_a_bar_goes_through_the_tasks_and_leaves_no_trace(smollm2, tmp_path):
    (tmp_path / "file").touch()
    options = {"prompt": "One, two,", "max_tokens": 1, "weight_cache": tmp_path / "file/cache"}
    with on_terminal(SHARDLM, "generate", *flags(model=smollm2, **options, **SLOW)) as terminal:
        assert terminal.finish() == 0
    tasks = ["Loading weights", "Calibrating", "Packing weights", "Caching weights"]
    drawn = [(tasks.index(task), int(part)) for task, part in re.findall(BAR, terminal.output)]
    assert len(set(drawn)) > 1
    assert drawn == sorted(drawn)
    warning, reply, speed, _ = visible_lines(terminal.output)
    assert re.fullmatch("warning: the weights are not cached: .*: File exists", warning)
    assert reply == " three"
    assert re.fullmatch(r"\[first token in .*, q4\]", speed)


@pytest.mark.parametrize(("command", "split"), [("chat", "1"), ("chat", "9,1"), ("train", "9,1")])
def test_ctrl_c_ends_a_job_that_is_loading(smollm2, tmp_path, command, split):
    options = {"model": smollm2, "split": split}
    if command == "train":
        data = write_json_lines(tmp_path / "rows.jsonl", [{"text": "One, two, three."}])
        options |= {"data": data, "output": tmp_path / "out", "lora_rank": 1}
    with on_terminal(SHARDLM, command, *flags(**options, **SLOW)) as terminal:
        terminal.wait_until(lambda: re.search(BAR, terminal.output))
        terminal.type(CTRL_C)
        assert terminal.finish() == 130
