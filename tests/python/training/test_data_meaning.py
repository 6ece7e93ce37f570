"""A row is learned as its author meant it, or refused by its line with the cause."""

import json

import pytest
from tokenizers import Tokenizer

from data_support import IGNORED, assistant, dry_run, model_folder, refusal, token_rows, user
from program import flags, generate, run, write_json_lines
from served_models import save_random

EOS = "<|im_end|>"
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}MORE{{ eos_token }}{% endfor %}"
CALLS = (
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments FORM }}){% endfor %}"
)
THOUGHTS = "{% if m.reasoning_content WHEN %}({{ m.reasoning_content }}){% endif %}"
ASK, REPLY = user("Tide?"), assistant("At six.")
SYSTEM = {"role": "system", "content": "Be brief."}
IDS = [51, 72, 67, 68, 30, 32, 83, 220, 82, 72, 87, 13]
MASK = [0] * 5 + [1] * 7


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"), "qwen", PLAIN.replace("MORE", ""))


@pytest.fixture
def shown(model, tmp_path):
    """Each row's text, with what is learned between « and »."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def text_of(row):
        text, was_learned = "", False
        for token, label in zip(row["input_ids"], row["labels"], strict=True):
            if (label != IGNORED) != was_learned:
                text, was_learned = text + "«»"[was_learned], not was_learned
            text += tokenizer.decode([token], skip_special_tokens=False)
        return (text + "»" * was_learned).replace(EOS, "$")

    def show(*rows, template=None, **values):
        if template is not None:
            values["chat_template"] = tmp_path / "template.jinja"
            values["chat_template"].write_text(template)
        return [text_of(row) for row in token_rows(model, tmp_path, rows, **values)]

    return show


def called(arguments, **fields):
    function = {"name": "tide", "arguments": arguments}
    return assistant(None, tool_calls=[{"type": "function", "function": function}], **fields)


def test_repeated_data_flags_add_their_files(model, tmp_path):
    one = write_json_lines(tmp_path / "one.jsonl", [{"input_ids": [1, 2]}])
    two = write_json_lines(tmp_path / "two.jsonl", [{"input_ids": [3, 4]}, {"input_ids": [5, 6]}])
    more = flags(model=model, data=two, eval_data=one, dry_run=True, json=True)
    result = json.loads(run("train", *flags(data=one, eval_data=two), *more).stdout)
    assert [row["input_ids"][0] for row in result["data"]] == [1, 3, 5]
    assert [row["input_ids"][0] for row in result["eval"]["data"]] == [3, 5, 1]


def test_a_run_on_two_files_is_a_run_on_their_rows(small_run):
    small_run.train(epochs=2)
    losses = small_run.metric("loss")
    lines = small_run.data.read_text().splitlines(keepends=True)
    rest = small_run.data.with_name("rest.jsonl")
    small_run.data.write_text("".join(lines[:5]))
    rest.write_text("".join(lines[5:]))
    assert run(*small_run.arguments(epochs=2, overwrite=True), "--data", rest).returncode == 0
    assert small_run.metric("loss") == losses


@pytest.mark.parametrize("flag", ["--model", "--adapter", "--prompt", "--input", "--max-tokens"])
def test_a_flag_that_takes_one_value_refuses_a_second(flag):
    result = run("generate", flag, "1", flag, "2")
    assert result.returncode == 2
    assert f"{flag} is given more than once, as '1' and as '2'" in result.stderr


def test_calls_are_learned_as_json_however_they_were_logged(shown):
    arguments = {"port": "Vell"}
    old = assistant(None, function_call={"name": "tide", "arguments": json.dumps(arguments)})
    replies = [called(json.dumps(arguments)), called(arguments), old]
    replies.append({"role": "assistant", "tool_calls": json.dumps(replies[0]["tool_calls"])})
    rows = [{"messages": [ASK, reply]} for reply in replies]
    expected = '[user]Tide?$«[assistant]tide({"port": "Vell"})$»'
    template = PLAIN.replace("MORE", CALLS)
    assert shown(*rows, template=template.replace("FORM", "| tojson")) == [expected] * 4
    # This one would print an object in Python's notation.
    as_text = shown(*rows[:2], template=template.replace("FORM", ""))
    assert as_text == [expected, expected.replace(": ", ":")]


def test_a_second_call_of_one_tool_cannot_go_missing(model, tmp_path):
    template = tmp_path / "template.jinja"
    first_only = CALLS.replace("FORM", "| tojson").replace(
        "m.tool_calls", "(m.tool_calls or [])[:1]"
    )
    template.write_text(PLAIN.replace("MORE", first_only))
    calls = called({})["tool_calls"]
    rows = [{"messages": [ASK, assistant("", tool_calls=calls * count)]} for count in (1, 2)]
    message = refusal(model, write_json_lines(tmp_path / "d.jsonl", rows), chat_template=template)
    assert "d.jsonl:2: the chat template leaves out a tool call" in message


@pytest.mark.parametrize("between", ["", "{{ '\\n' }}"])
def test_replies_get_an_eos_where_a_new_template_never_closes_them(shown, between):
    template = PLAIN.replace("MORE{{ eos_token }}", between)
    texts = shown({"messages": [ASK, assistant("A"), ASK, assistant("B")]}, template=template)
    end = "\n" if between else ""
    assert texts == [
        f"[user]Tide?{end}«[assistant]A$»",
        f"[user]Tide?{end}[assistant]A{end}[user]Tide?{end}«[assistant]B$»",
    ]


def test_reasoning_is_learned_under_any_of_its_names(shown):
    fields = ["reasoning_content", "reasoning", "thinking"]
    rows = [{"messages": [ASK, REPLY | {field: "See."}]} for field in fields]
    template = PLAIN.replace("MORE", THOUGHTS.replace("WHEN", ""))
    for field in fields:
        texts = shown(*rows, template=template.replace("reasoning_content", field))
        assert texts == ["[user]Tide?$«[assistant]At six.(See.)$»"] * 3
    assert shown(rows[0], ignore_columns=fields) == ["[user]Tide?$«[assistant]At six.$»"]


def test_replies_get_rows_of_their_own_where_the_template_rewrites_earlier_turns(shown):
    last_thought = PLAIN.replace("MORE", THOUGHTS.replace("WHEN", "and loop.last"))
    turns = [ASK, assistant("A", reasoning="a"), user("So?"), assistant("B", reasoning="b")]
    assert shown({"messages": turns}, template=last_thought) == [
        "[user]Tide?$«[assistant]A(a)$»",
        "[user]Tide?$[assistant]A$[user]So?$«[assistant]B(b)$»",
    ]
    last_system = """{% for m in messages[1:] %}[{{ m.role }}]
{{- messages[0].content if loop.last and m.role == 'user' }}
{{- m.content + eos_token }}{% endfor %}"""
    assert shown({"messages": [SYSTEM, ASK, REPLY]}, template=last_system) == [
        "[user]Be brief.Tide?$«[assistant]At six.$»"
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_takes_the_rows_that_a_dry_run_shows(model, small_run, ranks):
    template = small_run.data.with_name("template.jinja")
    template.write_text(PLAIN.replace("MORE", THOUGHTS.replace("WHEN", "and loop.last")))
    turns = [ASK, assistant("A", reasoning="a")]
    write_json_lines(small_run.data, [{"messages": turns * count} for count in (2, 1, 3)])
    values = {"model": model, "chat_template": template, "batch_size": 1, "ranks": ranks}
    values |= {"pack": ranks == 2, "max_length": 200}
    small_run.train(**values)
    losses = small_run.metric("loss")
    rows = dry_run(model, small_run.data, chat_template=template)["data"]
    assert len(rows) == 6
    write_json_lines(small_run.data, rows)
    small_run.train(**values, overwrite=True)
    assert small_run.metric("loss") == losses


def test_masks_beside_ids_decide_the_targets(model, tmp_path):
    rows = [{"input_ids": IDS, name: MASK} for name in ("completion_mask", "assistant_masks")]
    rows.append({"input_ids": IDS, "loss_mask": [bool(bit) for bit in MASK], "text": "Tide?"})
    labels = [IGNORED] * 8 + IDS[8:]
    rows.append({"input_ids": IDS, "labels": labels, "completion_mask": [*MASK[:-1], 0]})
    assert [row["labels"] for row in token_rows(model, tmp_path, rows)] == [
        *[[IGNORED] * 5 + IDS[5:]] * 3,
        [*labels[:-1], IGNORED],
    ]


def test_other_trainers_marks_for_context_are_a_weight_of_zero(shown):
    marks = [{"weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}]
    rows = [{"messages": [ASK, REPLY | mark, ASK, REPLY]} for mark in marks]
    assert shown(*rows) == ["[user]Tide?$[assistant]At six.$[user]Tide?$«[assistant]At six.$»"] * 4


def test_a_system_prompt_and_an_input_are_kept_in_any_case(shown):
    pair = {"prompt": "Tide?", "completion": "At six."}
    assert shown(
        pair | {"system": "Be brief."},
        {"System_Prompt": "Be brief.", "Messages": [{"Role": "user", "Content": "Tide?"}, REPLY]},
        {"instruction": "Tide?", "Input": "Port Vell", "output": "At six."},
    ) == [
        "Be brief.\n\nTide?«At six.$»",
        "[system]Be brief.$[user]Tide?$«[assistant]At six.$»",
        "[user]Tide?\n\nPort Vell$«[assistant]At six.$»",
    ]


def test_harmless_columns_and_copies_change_nothing(shown):
    extras = {"id": 7, "source": "log", "score": 0.5, "weight": 1, "images": [], "context": ""}
    pair, chat = {"prompt": "Tide?", "completion": "At six."}, {"messages": [ASK, REPLY]}
    rows = [pair, chat, {"text": "Q: Tide? A: At six."}]
    copies = [
        {"label": True, "text": "Tide? At six."},
        {"prompt": "Tide?", "chosen": [ASK, REPLY], "answer": "six"},
        {"question": "Tide?", "answer": "At six."},
    ]
    fuller = [row | extras | more for row, more in zip(rows, copies, strict=True)]
    assert shown(*fuller) == shown(*rows)


PAIR = {"prompt": "Tide?", "completion": "Go away."}
CHAT = {"messages": [ASK, REPLY]}
REFUSED = [
    (PAIR | {"label": False}, '"label" grades'),
    (CHAT | {"rejected": [ASK, assistant("No.")]}, '"rejected" grades'),
    ({"text": "A good sea.", "label": "good"}, "--columns prompt=text,completion=label"),
    ({"text": "A calm sea.", "label": 1}, "--ignore-columns label"),
    ({"text": "Six or ten?", "completion": "ten"}, '"text" beside "completion" is ambiguous'),
    ({"text": "Tide?", "system": "Be brief."}, 'no place for "system"'),
    ({"instruction": "Sum up.", "text": "A calm sea.", "output": "Calm"}, 'no place for "text"'),
    (PAIR | {"context": "Port Vell"}, 'no place for "context"'),
    (PAIR | {"reasoning": "See the table."}, 'no place for "reasoning"'),
    (PAIR | {"choices": ["Ebb", "Flood"]}, 'no place for "choices"'),
    (CHAT | {"kto_tag": False}, '"kto_tag" grades'),
    ({"input_ids": [1, 2], "completion_ids": [3]}, '"completion_ids" is not applied'),
    ({"messages": [ASK | {"images": ["a.png"]}, REPLY]}, "messages[0].images is no text"),
    ({"messages": [ASK, REPLY | {"thought": "See."}]}, "--ignore-columns thought"),
    ({"messages": [ASK, REPLY | {"label": False}]}, "messages[1].label is not applied"),
    ({"messages": [ASK, called({}) | {"content": "A tide."}]}, "leaves out the tool call"),
    (PAIR | {"Prompt": "Ebb?"}, 'two columns are named "prompt"'),
    (PAIR | {"weight": 0}, '"weight" is not 1'),
    (CHAT | {"images": ["a.png"]}, "only text is learned"),
    (CHAT | {"tools": [{"name": "tide"}]}, 'no place for "tools"'),
    ({"messages": [ASK], "response": "Tide"}, 'no place for "response"'),
    ({"messages": [SYSTEM, ASK, REPLY], "system": "Be kind."}, '"system" differs'),
    ({"input_ids": [1, 2], "target_mask": [0, 1]}, '"target_mask" is not applied'),
    ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, '"position_ids" is not applied'),
    ({"input_ids": [1, 2], "completion_mask": [1]}, '"completion_mask" has 1 items'),
    ({"messages": [ASK, REPLY | {"reasoning_content": "six"}]}, "-columns reasoning_content"),
    ({"messages": [ASK, REPLY | {"role": "asistant"}, ASK, REPLY]}, 'the role "asistant"'),
    ({"messages": [ASK | {"train": True}, REPLY]}, "only replies are learned"),
    ({"messages": [ASK, called('{"port": ')]}, "are no JSON object"),
]


@pytest.mark.parametrize(("row", "words"), REFUSED)
def test_a_row_that_would_lose_meaning_is_refused_by_line(model, tmp_path, row, words):
    message = refusal(model, write_json_lines(tmp_path / "d.jsonl", [{"text": "fine"}, row]))
    assert "d.jsonl:2: " in message
    assert words in message


def test_a_key_that_a_row_has_twice_is_refused(model, tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text": "a"}\n{"text": "b", "text": "c"}\n')
    assert "d.jsonl:2: " in refusal(model, tmp_path / "d.jsonl")


def test_either_reading_of_a_label_can_be_asked_for(model, shown, tmp_path):
    rows = [{"text": "Calm?", "label": "good"}, {"text": "Rough?", "Label": 0}]
    columns = "prompt=text,completion=label"
    assert shown(*rows, columns=columns) == ["Calm?«good$»", "Rough?«0$»"]
    assert shown(rows[0], ignore_columns="label") == ["C«alm?$»"]

    table = tmp_path / "d.csv"
    table.write_text("id,Q,A\n1,Calm?,good\n2,Rough?,0\n")
    assert "--columns" in refusal(model, table)
    expected = token_rows(model, tmp_path, rows, columns=columns)
    assert dry_run(model, table, columns="prompt=Q, completion=a")["data"] == expected


def test_a_prompt_beyond_the_maximum_length_makes_no_update(model, small_run):
    rows = [{"prompt": prompt, "completion": "At six."} for prompt in ("Tide?", "1" * 90, "Ebb?")]
    write_json_lines(small_run.data, rows)
    small_run.train(model=model, batch_size=1, max_length=32, epochs=2)
    assert [loss > 1 for loss in small_run.metric("loss")] == [True] * 4


def test_a_long_check_shows_its_progress_before_the_first_step(small_run):
    write_json_lines(small_run.data, [{"input_ids": [1, 2]}] * 2000)
    for values in {"steps": 1}, {"steps": 2, "resume": True, "ranks": 2}, {"dry_run": True}:
        before_training = small_run.train(**values).stderr.split("Training ")[0]
        assert before_training.count("rows.jsonl: 0 of 2000 rows") == 1


def test_a_first_release_checkpoint_goes_on_where_its_rows_are_now_read_otherwise(model, small_run):
    def train_and_age(rows, steps=1):
        write_json_lines(small_run.data, rows)
        small_run.train(model=model, steps=steps, overwrite=True)
        [path] = small_run.output.glob("checkpoints/*/state.json")
        state = json.loads(path.read_text())
        del state["identity"]["data reading"]
        state["identity"]["--data"] = "2 rows of 4 tokens, checksum 0123456789abcdef"
        old = {key: state[key] for key in ("steps_done", "ranks", "identity")}
        path.write_text(json.dumps(old | {"format": 1}))

    resume = {"model": model, "steps": 2, "resume": True}
    for row in PAIR, {"input_ids": [1, 2], "completion_mask": [0, 1]}:
        train_and_age([row] * 2)
        assert "Resuming after step 1" in small_run.train(**resume).stderr
    # The rows may have filled more packs, and so more steps of an epoch.
    train_and_age([PAIR] * 2, steps=3)
    assert "by other rules" in small_run.train(model=model, epochs=1, resume=True).stderr
    for rows in [PAIR] * 3, [{"input_ids": [1, 2]}] * 2:
        train_and_age(rows)
        assert "of another run: --data" in small_run.refusal(**resume)


def test_a_prompt_files_roles_are_read_as_a_rows_are(tmp_path):
    model = save_random(tmp_path / "model")
    lines = [{"messages": [ASK | {"role": role}]} for role in ("user", " USER", "human", "usr")]
    path = write_json_lines(tmp_path / "in.jsonl", lines[:3])
    first, *others = [reply["prompt_ids"] for reply in generate(model, input=path, max_tokens=1)]
    assert others == [first, first]
    result = run("generate", *flags(model=model, input=write_json_lines(path, lines)))
    assert 'in.jsonl:4: messages[0] has the role "usr"' in result.stderr


def test_a_prompt_file_refuses_a_system_prompt_that_it_would_not_apply(tiny_model, tmp_path):
    path = write_json_lines(tmp_path / "in.jsonl", [{"prompt_ids": [1], "System": "Be brief."}])
    result = run("generate", *flags(model=tiny_model("llama"), input=path))
    assert (result.returncode, 'in.jsonl:1: "System" is not' in result.stderr) == (2, True)


def test_a_first_release_scaling_study_takes_more_results(model, small_run):
    def study(rows):
        values = {"model": model, "data": write_json_lines(small_run.data, rows), "steps": 1}
        values |= {"from_scratch": True, "strategies": "ddp", "rank_counts": 1, "warm_up": 0}
        return run("scaling", *flags(output=small_run.output, **values)).returncode

    assert study([PAIR] * 2) == 0
    path = small_run.output / "results.json"
    results = json.loads(path.read_text())
    results["job"]["data"] = "2 rows, 4 tokens, checksum 01234567, seed 42"
    path.write_text(json.dumps(results))
    assert (study([PAIR] * 3), study([PAIR] * 2)) == (2, 0)
