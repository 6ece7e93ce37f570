"""./dev in a scratch checkout, with fake tools that only log how they were called."""

import hashlib
import os
import re
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import yaml

from mock_hub import LoopbackServer

ROOT = Path(__file__).resolve().parents[3]
REAL_TOOLS = """bash cat chmod cmp cp curl dirname env grep mkdir mv nproc realpath rm rmdir
sha256sum touch tr"""

LOGGER = '#!/usr/bin/env bash\necho "${0##*/} $*" >>"$HOME/calls"\n'
INSTALLER = f"""{LOGGER}
[[ -z $INSTALL_FAILS ]] || exit 1
while [[ $1 != --prefix ]]; do shift; done
mkdir -p "$2/conda-meta" "$2/bin"
cp "$HOME"/packages/* "$2/bin"
"""
CMAKE = f"""{LOGGER}
echo "noise"
env >"$HOME/build-environment"
[[ -z $CONFIGURE_FAILS ]] || exit 1
[[ $1 != --install ]] || exit 0
while [[ $1 != --preset ]]; do shift; done
mkdir -p "build/$2/bin"
touch "build/$2/build.ninja"
cp "$HOME/packages/shardlm" "build/$2/bin"
"""


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


class Machine:
    def __init__(self, home, release_url):
        self.home = home
        self.checkout = home / "my checkout"
        shutil.copytree(ROOT / "env", self.checkout / "env")
        shutil.copy(ROOT / "dev", self.checkout)
        self.pretend_to_be("Linux", "x86_64")
        for tool in REAL_TOOLS.split():
            (home / "bin" / tool).symlink_to(shutil.which(tool))
        shardlm = f"{LOGGER}cat"
        packages = {"cmake": CMAKE, "ctest": LOGGER, "pytest": LOGGER, "shardlm": shardlm}
        packages["patchelf"] = LOGGER
        packages["python"] = f"{LOGGER}[[ -z $PIP_FAILS ]]"
        packages["npm"] = f"{LOGGER}[[ -z $NPM_FAILS ]]"
        for name, text in packages.items():
            write_program(home / "packages" / name, text)
        self.env = {"HOME": home, "PATH": home / "bin", "SHARDLM_MICROMAMBA_URL": release_url}

    def pretend_to_be(self, system, processor):
        answers = f"-s) echo {system};; -m) echo {processor};; *) echo {system} {processor};;"
        write_program(self.home / "bin/uname", f"#!/bin/sh\ncase $1 in {answers} esac\n")

    def install(self, *installers):
        for name in installers:
            write_program(self.home / "bin" / name, INSTALLER)

    def release(self, platform, hashed=INSTALLER):
        (self.home / f"micromamba-{platform}").write_text(INSTALLER)
        checksum = hashlib.sha256(hashed.encode()).hexdigest()
        (self.home / f"micromamba-{platform}.sha256").write_text(checksum)

    def dev(self, *arguments, status=0, **variables):
        """Returns the calls that the fake tools saw."""
        (self.home / "calls").write_text("")
        self.result = subprocess.run(
            [self.checkout / "dev", *arguments],
            env=self.env | variables,
            cwd=self.home,
            input="a prompt",
            capture_output=True,
            text=True,
        )
        assert self.result.returncode == status, self.result.stderr
        return (self.home / "calls").read_text().splitlines()


@pytest.fixture
def machine(tmp_path):
    with LoopbackServer(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as release_page:
        yield Machine(tmp_path, release_page.url)


@pytest.mark.parametrize(
    ("processor", "platform"), [("x86_64", "linux-64"), ("aarch64", "linux-aarch64")]
)
def test_with_no_installer_the_hosts_micromamba_is_downloaded_once(machine, processor, platform):
    machine.pretend_to_be("Linux", processor)
    machine.release(platform)
    first = machine.dev("build")[0]
    assert first.startswith("micromamba create")
    variants = yaml.safe_load((ROOT / "recipe" / "variants.yaml").read_text())
    [compiler], [glibc] = variants["cxx_compiler_version"], variants["c_stdlib_version"]
    assert first.endswith(f"gxx_{platform}={compiler} sysroot_{platform}={glibc}")

    (machine.home / f"micromamba-{platform}").unlink()
    assert machine.dev("build", "cuda")[0].startswith("micromamba install")


def test_a_micromamba_with_a_wrong_checksum_is_never_run(machine):
    machine.release("linux-64", hashed="something else")
    for _ in range(2):
        assert machine.dev("run", status=1) == []
        assert "wrong checksum" in machine.result.stderr


def test_a_missing_release_is_reported(machine):
    assert machine.dev("run", status=1) == []
    assert "could not download" in machine.result.stderr


def test_another_system_is_refused(machine):
    machine.pretend_to_be("Darwin", "arm64")
    assert machine.dev("run", status=1) == []
    assert "not on Darwin arm64" in machine.result.stderr


@pytest.mark.parametrize(
    "installers", [("micromamba", "mamba", "conda"), ("mamba", "conda"), ("conda",)]
)
def test_the_fastest_installer_at_hand_is_used(machine, installers):
    machine.install(*installers)
    assert machine.dev("build")[0].startswith(f"{installers[0]} create")


def test_run_installs_only_what_the_product_needs_and_only_once(machine):
    machine.install("conda")
    (install,) = (call for call in machine.dev("run") if call.startswith("conda"))
    assert install.count("--file") == 1
    assert "env/build.txt" in install
    packages = (ROOT / "env/build.txt").read_text()
    assert not any(heavy in packages for heavy in ("torch", "cuda", "nccl", "python"))

    calls = machine.dev("run", "plan", "--json")
    assert calls == ["cmake --build --preset release --target shardlm", "shardlm plan --json"]


def test_run_leaves_standard_input_and_output_to_the_program(machine):
    machine.install("conda")
    assert machine.dev("run")[-1].startswith("shardlm generate --ranks 2")
    assert machine.result.stdout == "a prompt"


def test_run_after_test_builds_only_the_product(machine):
    machine.install("conda")
    calls = machine.dev("test")
    assert calls[-4:-2] == ["ctest --preset release", "ctest --preset sanitize"]
    together, alone = (call.split() for call in calls[-2:])
    assert (together[0], together[-2:]) == ("pytest", ["--ignore", alone[1]])
    assert machine.dev("run")[:-1] == ["cmake --build --preset release --target shardlm"]


def test_arguments_pick_python_tests_and_skip_the_others(machine):
    machine.install("conda")
    calls = machine.dev("test", "-k", "llama")
    assert [call for call in calls if call.startswith(("ctest", "pytest"))] == ["pytest -k llama"]


def test_the_references_from_pip_are_installed_until_that_has_worked_once(machine):
    machine.install("conda")
    calls = machine.dev("test", status=1, PIP_FAILS="1")
    (install,) = (call for call in calls if call.startswith("python -m pip install"))
    assert not any(call.startswith(("ctest", "pytest")) for call in calls)
    assert "--no-deps" in install
    references, transformers = (call for call in machine.dev("test") if "pip install" in call)
    assert references == install
    assert transformers == install.replace("/references", "/transformers")
    assert not any("pip install" in call for call in machine.dev("test"))


def test_the_agents_are_installed_at_exact_versions_until_that_has_worked_once(machine):
    machine.install("conda")
    calls = machine.dev("test", status=1, NPM_FAILS="1")
    assert not any(call.startswith(("ctest", "pytest")) for call in calls)
    (install,) = (call for call in machine.dev("test") if call.startswith("npm"))
    assert install.startswith(f"npm install --global --prefix {machine.checkout}/.env/agents ")
    assert re.search(r" error( @?[\w/-]+@\d+\.\d+\.\d+){3}$", install)
    assert not any(call.startswith("npm") for call in machine.dev("test"))


def test_a_changed_package_list_is_installed_and_configured_afresh(machine):
    machine.install("conda")
    machine.dev("build")
    os.utime(machine.checkout / "build/release/build.ninja", (0, 0))
    (machine.checkout / "env/build.txt").write_text("cmake=5\n")
    install, configure, _ = machine.dev("build")
    assert install.startswith("conda install")
    assert configure == "cmake --fresh --preset release"


@pytest.mark.parametrize(
    ("fault", "retried"), [("INSTALL_FAILS", "conda create"), ("CONFIGURE_FAILS", "cmake --fresh")]
)
def test_a_failed_step_stops_the_run_and_is_retried_by_the_next(machine, fault, retried):
    machine.install("conda")
    assert machine.dev("run", status=1, **{fault: "1"})[-1].startswith(retried)
    assert machine.dev("run")[0].startswith(retried)


def test_another_toolchains_variables_do_not_reach_the_build(machine):
    machine.install("conda")
    names = "CC CXX CFLAGS CXXFLAGS LDFLAGS CPATH CMAKE_PREFIX_PATH CONDA_PREFIX RUSTFLAGS MPI_HOME"
    machine.dev("build", **dict.fromkeys(names.split(), "/from/elsewhere"))
    assert "/from/elsewhere" not in (machine.home / "build-environment").read_text()


def test_install_takes_an_empty_folder_and_later_updates_it(machine):
    machine.install("conda")
    prefix = machine.home / "my tools"
    prefix.mkdir()
    create = f"conda create --yes --prefix {prefix} "
    assert any(call.startswith(create) for call in machine.dev("install", "my tools"))
    assert [call.split()[0] for call in machine.dev("install", prefix)] == [
        "cmake",
        "cmake",
        "patchelf",
    ]


def test_install_leaves_a_folder_of_other_files_alone(machine):
    machine.install("conda")
    assert machine.dev("install", "packages", status=1) == []
    assert "is in use" in machine.result.stderr
    for arguments in ([], [""], ["--help"]):
        assert machine.dev("install", *arguments, status=2) == []


def test_an_install_and_the_conda_package_have_the_builds_versions():
    def pins(path):
        return set(re.findall(r"^(?: +- )?([\w-]+=[\d.]+)$", (ROOT / path).read_text(), re.M))

    build = pins("env/build.txt")
    assert set() < pins("env/run.txt") < build
    assert pins("recipe/recipe.yaml") == {pin for pin in build if not pin.startswith("ccache")}
    version = re.search(r"shardlm VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert f"version: {version}\n" in (ROOT / "recipe/recipe.yaml").read_text()
