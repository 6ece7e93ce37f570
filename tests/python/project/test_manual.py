"""The manual as ./dev docs builds it, and its quick start as a user would type it."""

import re
import shutil
import socket
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urlsplit

import pytest

from manual import DOCS, code_blocks
from program import ROOT, run

ADDRESS = "https://example.org/manual"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.loads, self.tags = set(), [], [], {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        fields = dict(attributes)
        self.ids.add(fields.get("id"))
        name = fields.get("property") or fields.get("name") or ""
        if tag == "meta" and name.startswith(("og:", "twitter:")):
            self.tags[name] = fields["content"]
        elif fields.get("rel") == "canonical":
            self.tags["canonical"] = fields["href"]
        elif target := fields.get("href") or fields.get("src"):
            (self.links if tag == "a" else self.loads).append(target)


def build_site(site, *options, address=""):
    settings = {"SHARDLM_SITE_URL": address}
    result = run("docs", "--site-dir", site, *options, program=ROOT / "dev", env=settings)
    assert result.returncode == 0, result.stderr
    pages = {path.name: Page(path) for path in site.glob("*.html") if path.name != "404.html"}
    assert set(pages) == {f"{path.stem}.html" for path in DOCS.glob("*.md")}
    return pages


def test_the_site_is_whole_and_loads_nothing_from_other_hosts(tmp_path):
    pages = build_site(tmp_path)
    for name, page in pages.items():
        assert page.tags == {}
        assert page.loads
        assert [target for target in page.loads if urlsplit(target).netloc] == []
        for target in page.loads + [link for link in page.links if not urlsplit(link).netloc]:
            file, anchor = urldefrag(unquote(target))
            assert (tmp_path / (file or name)).is_file(), f"{name}: {target}"
            assert not anchor or anchor in pages[file or name].ids, f"{name}: {target}"
    assert "<code>--device cpu|cuda</code>" in (tmp_path / "commands.html").read_text()
    for sheet in tmp_path.rglob("*.css"):
        assert not re.search(r"""(url\(|@import )["']?(https?:)?//""", sheet.read_text())


def test_an_address_gives_each_page_its_own_tags_and_no_picture(tmp_path):
    pages = build_site(tmp_path, address=ADDRESS)
    for name, page in pages.items():
        tags = page.tags
        assert tags["canonical"] == tags["og:url"] == f"{ADDRESS}/{name}"
        assert tags["og:title"] == tags["twitter:title"]
        assert tags["og:description"] == tags["twitter:description"]
        assert "language models over MPI" in tags["og:description"]
        assert [tag for tag in tags if "image" in tag] == []
    assert pages["index.html"].tags["og:title"] == "shardlm"
    assert pages["serving.html"].tags["og:title"] == "Serving - shardlm"


@pytest.mark.parametrize("address", ["", ADDRESS])
def test_a_logo_is_the_picture_only_with_an_address(tmp_path, address):
    (tmp_path / "docs").symlink_to(DOCS)
    shutil.copytree(ROOT / "tools/site", tmp_path / "tools/site")
    config = tmp_path / "mkdocs.yml"
    config.write_text(f"INHERIT: {ROOT / 'mkdocs.yml'}\ntheme:\n  logo: icon.svg\n")
    tags = build_site(tmp_path / "site", "--config-file", config, address=address)["data.html"].tags
    expected = f"{ADDRESS}/icon.svg" if address else None
    assert (tags.get("og:image"), tags.get("twitter:image")) == (expected, expected)


def test_the_family_that_the_manual_walks_through_is_the_real_one():
    source = (ROOT / "src/model/families/qwen3_moe.cpp").read_text()
    *parts, entry = code_blocks("families.md", "cpp")
    assert [part in source for part in parts] == [True, True]
    assert entry in (ROOT / "src/model/families/family.cpp").read_text()


@pytest.mark.parametrize("page", [DOCS / "architecture.md", ROOT / "CONTRIBUTING.md"])
def test_the_paths_that_developers_are_sent_to_exist(page):
    paths = re.findall(r"`(?!build/)([a-z_]+/[a-z0-9_/.-]*)`", page.read_text())
    assert len(paths) > 20
    # A table of a folder's parts names them from that folder.
    places = [ROOT, ROOT / "src", *(ROOT / "src").iterdir()]
    missing = [path for path in paths if not any((place / path).exists() for place in places)]
    assert missing == []


def test_the_quick_start_runs_as_written(tmp_path):
    """But for its folder and its port, which may be taken."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    install, *rest = code_blocks("quickstart.md", "sh")
    steps = [f"cd '{ROOT}'\n{install}cd '{tmp_path}'\n", *rest, "wait $!\n"]
    stop_server = "trap 'jobs -p | xargs -r kill' EXIT\n"
    script = stop_server + "printf '\\f'\n".join(steps)
    script = script.replace("~/opt/shardlm", f"'{tmp_path}/shardlm'").replace("8000", str(port))

    result = run("-ec", script, program="bash", timeout_s=900)
    assert result.returncode == 0, result.stderr
    version, reply, _, plan, tuned, served, *_ = result.stdout.split("\f")
    assert version.startswith("shardlm 0.")
    assert "Madrid" in reply
    assert "Ahoy" not in reply
    assert "rank" in plan.lower()
    losses, saved, answer, *_ = tuned.splitlines()
    assert losses.startswith("Training loss: ")
    assert saved.startswith("Saved the adapter.")
    assert answer.startswith("Ahoy!")
    assert '"object":"chat.completion"' in served

    for name in ("bin/shardlm", "lib/libshardlm.so"):
        libraries = run(tmp_path / "shardlm" / name, program="ldd").stdout
        assert f"libmpi.so.12 => {tmp_path}/" in libraries
        assert "toolchain" not in libraries
        assert "not found" not in libraries
