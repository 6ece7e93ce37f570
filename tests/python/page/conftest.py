"""Headless browsers, and the real server with a model that recites."""

import pytest

from browsers import BROWSERS
from chat_page import DESKTOP, Page, save_reciter
from server import serve


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_reciter(tmp_path_factory.mktemp("m"))


@pytest.fixture(scope="module")
def server(model):
    with serve(model, split=[2, 1, 1], served_model_name="owner/<i>tiny", draft="off") as running:
        yield running


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request, downloads):
    with BROWSERS[request.param](downloads) as started:
        yield started


@pytest.fixture
def open_page(browser):
    yield lambda server, size=DESKTOP, **options: Page(browser, server, size, **options)
    faults = browser.execute_script("return seen.faults")
    browser.get("about:blank")
    assert faults == []


@pytest.fixture
def page(open_page, server):
    return open_page(server)
