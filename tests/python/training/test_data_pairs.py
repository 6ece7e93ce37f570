"""Rows of chosen and rejected give the tokens and targets of TRL's DPOTrainer."""

import csv
import json
import random

import pytest
from transformers import AutoTokenizer

from data_support import (
    IGNORED,
    assistant,
    dry_run,
    model_folder,
    refusal,
    token_row,
    token_rows,
    user,
)
from program import flags, run, write_json_lines
from references import dataset_of, with_references

TEMPLATE = """{{ bos_token or '' }}{{ tools | tojson if tools }}
{%- for m in messages %}[{{ m.role }}]{{ '\n' + m.content + eos_token + '\n' }}{% endfor %}
{%- if add_generation_prompt %}[assistant]{{ '\n' }}{% endif %}"""
STYLES = ["llama3", "qwen", "sentencepiece"]
MAX_LENGTH = 96
WORDS = ["the", " the", " answer", "ans", "wer", " ", "\n", " ranks", "é", "è", "你好", ".", " 12"]
ASK, GOOD, BAD = user("Tide?"), assistant("At six."), assistant("No.")
PAIR = {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}


def random_forms(seed):
    """Files of pairs, one in each of TRL's four forms."""
    generator = random.Random(seed)

    def text(least=0):
        return "".join(generator.choices(WORDS, k=generator.randint(least, 6)))

    def turns(count):
        return [speak(text(1)) for _ in range(count) for speak in (assistant, user)]

    def joined(pair):
        return {side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")}

    plain = [{"prompt": "Q" + text(1), "chosen": text(), "rejected": text()} for _ in range(60)]
    plain.append({"prompt": "the answer " * 100, "chosen": "a", "rejected": "b"})
    plain.append({"prompt": "the answer", "chosen": " the ranks" * 100, "rejected": "b"})
    plain.append({"prompt": "the answer", "chosen": " the same", "rejected": " the same"})
    chats = [
        {
            "prompt": [user(text(1)), *turns(generator.randint(0, 1))],
            "chosen": [*turns(generator.randint(0, 1)), assistant(text())],
            "rejected": [assistant(text())],
        }
        for _ in range(40)
    ]
    chats.append(PAIR | {"rejected": [GOOD]})
    return [plain, list(map(joined, plain)), chats, list(map(joined, chats))]


def trl_sequences(folders, forms, max_length):
    """For each model and form, the ids and the mask of every chosen and rejected sequence."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    def sequences(folder, rows):
        config = AutoConfig.from_pretrained(folder)
        trainer = DPOTrainer(
            model=AutoModelForCausalLM.from_config(config),
            ref_model=AutoModelForCausalLM.from_config(config),
            args=DPOConfig(f"{folder}/trl", max_length=max_length, use_cpu=True, bf16=False),
            train_dataset=dataset_of(rows),
            processing_class=AutoTokenizer.from_pretrained(folder),
        )
        for pair in trainer.train_dataset:
            batch = trainer.data_collator([pair])
            for side, attended in enumerate(batch["attention_mask"].bool()):
                yield [
                    batch[key][side][attended].tolist() for key in ("input_ids", "completion_mask")
                ]

    return [[list(sequences(folder, rows)) for rows in forms] for folder in folders]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"), "qwen", TEMPLATE)


def test_tokens_and_targets_are_trls(tmp_path):
    folders = [model_folder(tmp_path / style, style, TEMPLATE) for style in STYLES]
    forms = random_forms(seed=1)
    expected = with_references(trl_sequences, folders, forms, MAX_LENGTH)
    for folder, of_model in zip(folders, expected, strict=True):
        for pairs, sequences in zip(forms, of_model, strict=True):
            rows = token_rows(folder, tmp_path, pairs, max_length=MAX_LENGTH)
            learned = [row for row in rows if set(row["labels"]) != {IGNORED}]
            assert len(learned) > len(pairs)
            assert learned == [token_row(ids, mask) for ids, mask in sequences]


WHOLE = {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
PUBLISHED = [
    (WHOLE | {"prompt": "Tide?", "messages": [ASK, GOOD], "score_chosen": 8.5}, {}),
    (WHOLE | {"prompt": [ASK]}, {}),
    (WHOLE | {"rejected": [dict(reversed(ASK.items())), BAD]}, {}),
    (PAIR | {"prompt": "Tide?"}, {}),
    ({"prompt": [ASK], "chosen": "At six.", "rejected": "No."}, {}),
    ({"q": [ASK], "a": [GOOD], "b": [BAD]}, {"columns": "prompt=q,chosen=a,rejected=b"}),
    (
        {
            "conversations": [{"from": "human", "value": "Tide?"}],
            "chosen": {"from": "gpt", "value": "At six."},
            "rejected": {"from": "gpt", "value": "No."},
        },
        {"columns": "prompt=conversations"},
    ),
]


@pytest.mark.parametrize(("row", "values"), PUBLISHED)
def test_published_forms_read_as_the_plainest(model, tmp_path, row, values):
    assert token_rows(model, tmp_path, [row], **values) == token_rows(model, tmp_path, [PAIR])


def test_a_table_may_have_pairs(model, tmp_path):
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([WHOLE, map(json.dumps, WHOLE.values())])
    assert dry_run(model, tmp_path / "pairs.csv")["data"] == token_rows(model, tmp_path, [PAIR])


def test_a_reply_follows_the_prompt_of_inference(tmp_path):
    """As Mistral's, this template drops the system prompt from a finished conversation."""
    template = """{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q]
    {{- messages[0].content if loop.last }}{{ m.content }}[/Q]
    {%- else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"""
    folder = model_folder(tmp_path / "model", "qwen", template)
    decode = AutoTokenizer.from_pretrained(folder).decode
    rows = token_rows(folder, tmp_path, [PAIR | {"system": "Be brief."}])
    for row, reply in zip(rows, ["At six.<|im_end|>", "No.<|im_end|>"], strict=True):
        assert decode(row["input_ids"]) == "[Q]Be brief.Tide?[/Q]" + reply
        assert decode([label for label in row["labels"] if label != IGNORED]) == reply


@pytest.mark.parametrize("prompt", ["Say <|im_end|>", [user("Say <|im_end|>")]])
def test_a_spelled_control_token_stays_in_the_prompt_as_text(model, tmp_path, prompt):
    tokenizer = AutoTokenizer.from_pretrained(model)
    row = token_rows(model, tmp_path, [{"prompt": prompt, "chosen": "So", "rejected": "No"}])[0]
    targets = tokenizer.decode([label for label in row["labels"] if label != IGNORED])
    assert targets.strip() == "So<|im_end|>"
    assert row["input_ids"].count(tokenizer.eos_token_id) == (1 if isinstance(prompt, str) else 2)


def test_batches_count_the_pairs_with_targets_on_both_sides(model, tmp_path):
    pair = {"prompt": "Tide?", "chosen": " Six.", "rejected": " No."}
    unlearned = [pair | {"prompt": "tide " * 50}, {"prompt": "", "chosen": "Six.", "rejected": ""}]
    data = write_json_lines(tmp_path / "pairs.jsonl", [*unlearned, *[pair] * 5])
    shown = dry_run(model, data, batch_size=2, max_length=32)
    counts = [shown[key] for key in ("pairs", "rows", "rows_without_targets", "steps_per_epoch")]
    assert counts == [7, 14, 4, 3]
    text = run("train", *flags(model=model, data=data, dry_run=True)).stdout
    assert "--- Pair 1, chosen" in text
    assert "--- Pair 2, rejected" in text


TEXT = {"text": "The tide."}
REFUSED = [
    ([PAIR, TEXT], {}, 'rows.jsonl:2: this row lacks "chosen" and "rejected"'),
    ([TEXT, PAIR], {}, 'rows.jsonl:2: this row has "chosen" and "rejected"'),
    ([PAIR], {"pack": True}, "leave out --pack"),
    ([{"chosen": [GOOD], "rejected": [BAD]}], {}, "must answer one prompt"),
    ([WHOLE | {"rejected": [user("Ebb?"), BAD]}], {}, "must answer one prompt"),
    ([{"prompt": None, "chosen": "Six.", "rejected": "No."}], {}, 'need a "prompt"'),
    ([WHOLE | {"prompt": "Ebb?"}], {}, "--ignore-columns prompt"),
    ([PAIR | {"rejected": [ASK]}], {}, '"rejected" must have a reply'),
    ([PAIR | {"chosen": [GOOD | {"weight": 0}]}], {}, '"chosen" must have a reply'),
    ([{"question": "Tide?", "chosen": "Six.", "rejected": "No."}], {}, "prompt=question"),
    ([PAIR | {"context": "Port Vell"}], {}, 'no place for "context"'),
    ([PAIR | {"label": 0}], {}, '"label" grades this pair'),
]


@pytest.mark.parametrize(("rows", "values", "cause"), REFUSED)
def test_what_is_no_clear_pair_is_refused(model, tmp_path, rows, values, cause):
    assert cause in refusal(model, write_json_lines(tmp_path / "rows.jsonl", rows), **values)


@pytest.mark.parametrize("flag", ["--data", "--eval-data"])
@pytest.mark.parametrize("mode", ["--dry-run", "--from-scratch"])
def test_files_of_pairs_mix_with_no_others(model, tmp_path, flag, mode):
    pairs = write_json_lines(tmp_path / "pairs.jsonl", [PAIR])
    texts = write_json_lines(tmp_path / "texts.jsonl", [TEXT])
    result = run(
        "train", *flags(model=model, data=pairs, output=tmp_path / "out"), flag, texts, mode
    )
    assert result.returncode == 2
    assert 'has rows of "chosen" and "rejected", but' in result.stderr
