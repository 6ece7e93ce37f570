"""A task of ten turns and two prompts, in which an agent reads files and edits one."""

from agents import Session

PROMPTS = ["Mend the greeting in greeting.txt.", "Now sign it."]
ANSWERS = ["The greeting is mended.", "It is signed."]
FILE = "greeting.txt"
BEFORE, AFTER = "Helo, world\n", "Hello, world, from Ada\n"
# Each is longer than a window of the windowed model.
NOTES = {
    f"notes{number}.txt": "".join(
        f"Note {number}.{line} is about spelling.\n" for line in range(60)
    )
    for number in range(3)
}


def carry_out(agent, read, edit, folder):
    """Returns the Session. `read(path)` and `edit(path, old_line, new_line)` give the text of a
    call to the agent's tools."""
    for name, text in (NOTES | {FILE: BEFORE}).items():
        (agent.project / name).write_text(text)
    file, *notes = (agent.project / name for name in (FILE, *NOTES))
    steps = [
        read(file),
        "I will look at the notes.\n" + read(notes[0]),
        read(notes[1]),
        edit(file, BEFORE.strip(), "Hello, world"),
        ANSWERS[0],
        read(notes[2]),
        read(file),
        edit(file, "Hello, world", AFTER.strip()),
        read(file),
        ANSWERS[1],
    ]
    replies = [f"<think>This is step {index}.</think>{step}" for index, step in enumerate(steps)]
    return Session(agent, PROMPTS, replies, folder)


def assert_finished(session):
    assert (session.agent.project / FILE).read_text() == AFTER
    for answer, printed in zip(ANSWERS, session.answers, strict=True):
        assert answer in printed
    turns = [each for each in session.exchanges if each.body and each.json.get("tools")]
    assert [turn.status for turn in turns] == [200] * len(session.replies)
    # What the tools read has reached the model.
    for text in (BEFORE, *NOTES.values(), AFTER):
        assert text.splitlines()[-1] in turns[-1].body.decode()
