"""What the chat page says while a server loses a rank and gets it back."""

import contextlib
import fcntl
import os
import shutil
import signal
import uuid
from pathlib import Path

from selenium.webdriver import Keys

from chat_page import MARKUP, PHONE
from server import serve
from test_launch import processes_with

# A hidden tab asks nothing, and one that comes back asks at once.
COME_BACK = "document.dispatchEvent(new Event('visibilitychange'))"


@contextlib.contextmanager
def holding_up_readers(path):
    """Meanwhile, whoever opens the file waits."""
    with path.open("r+") as file:
        # The holder is told of each reader, by default with a signal that would end it.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield


def test_a_reply_waits_through_a_recovery_and_the_page_tells_of_it(open_page, model, tmp_path):
    own, mark = shutil.copytree(model, tmp_path / "model"), uuid.uuid4().hex
    with serve(own, ranks=2, min_ranks=1, draft="off", env={"TEST_MARK": mark}) as server:
        page = open_page(server)
        assert (page.texts("#rank-rows th"), page.texts("#ranks li")) == (["0", "1"], [])
        page.start_endless_reply()
        environments = {pid: Path(f"/proc/{pid}/environ") for pid in processes_with(mark)}
        [rank] = (pid for pid, path in environments.items() if b"PMI_RANK=1" in path.read_bytes())
        with holding_up_readers(own / "config.json"):
            os.kill(rank, signal.SIGKILL)
            page.wait_until(lambda: "Waiting while the server recovers" in page.text(".figures"))
            assert "Replies wait, and then go on" in page.text("#notices .news")
            assert "was killed or crashed" in page.text("#events li")
            length = len(page.text(".reply"))

        page.wait_for_texts("#notices > *", ["A rank was lost. The model runs on 1 of 2 ranks."])
        assert page.texts("#rank-rows th, #missing li") == [
            "0",
            "Rank 1 of the full job is missing.",
        ]
        page.wait_until(lambda: len(page.text(".reply")) > length)
        page.wait_until(lambda: "tokens/s" in page.text(".figures"))
        assert (page.text("#send"), len(page.requests())) == ("Stop", 1)

        page.press(Keys.ESCAPE)
        server.wait_until(lambda: server.metrics()["shardlm_returns_total"] == 1)
        page.run(COME_BACK)
        page.wait_for_texts("#notices > *", ["A rank is back. The model runs on 2 of 2 ranks."])
        assert page.texts("#rank-rows th, #missing li") == ["0", "1"]
        events = server.json("/ranks")["recovery"]["events"]
        assert page.texts("#events span") == [each["text"] for each in reversed(events)]


def test_hosts_and_events_stay_text_and_fit_a_phone(open_page, server):
    page = open_page(server, PHONE)
    recovery = {
        "state": "ready",
        "hosts": ["a", "a", MARKUP],
        "events": [{"time": 0, "text": MARKUP}],
    }
    recovery["missing"] = [{"rank": 3, "host": "<i>d", "left_out": True}]
    draw = "(await import('./ranks.js')).drawRanks(arguments[0])"
    page.run(draw, server.json("/ranks") | {"recovery": recovery})
    page.click("#panel-toggle")
    assert page.texts("#rank-rows th, .host") == ["a", "0", "1", MARKUP, "2"]
    left_out = "Rank 3 of the full job, on <i>d, keeps failing, and is left out."
    assert page.texts("#missing li, #events span") == [left_out, MARKUP]
    assert page.run("return panel.scrollWidth <= panel.clientWidth")
