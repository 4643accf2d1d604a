"""A setting that nothing would read is refused, and a server's key is never repeated."""

from pathlib import Path

import pytest

from gsparse import cli
from gsparse.cli import generate, prune
from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.config import load_workflow

SECRET = "made-up-swordfish"
WITH_CONFIGS = ["--config-dir", "mine"]


@pytest.fixture(autouse=True)
def configs(command):
    Path("mine/case").mkdir(parents=True)
    Path("mine/case/wide.yaml").write_text("# @package _global_\ncolumns: 77\n")


@pytest.mark.parametrize("flags", [[], WITH_CONFIGS, [*WITH_CONFIGS, "--cfg", "all"], [*WITH_CONFIGS, "-m"]], ids=str)
@pytest.mark.parametrize(
    "start",
    [
        *("+refine.key=", "++refine.key=", "~refine.key=", "refine.key:", "--refine.key=", "+refine.apiKey="),
        *("--api-key=", "+key=", "GSPARSE_API_KEY=", "+hydra.job.env_set.GSPARSE_API_KEY="),
    ],
)
def test_a_key_is_refused_and_appears_nowhere(command, start, flags):
    status, out, err = command(cli.main, "matrix=a.mtx", start + SECRET, *flags)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "comes from the variable GSPARSE_API_KEY" in err
    assert SECRET not in err
    assert sorted(path.name for path in Path().iterdir()) == ["a.mtx", "mine"]


@pytest.mark.parametrize("main", [cli.main, prune.main, generate.main], ids=["gsparse", "prune", "generate"])
@pytest.mark.parametrize("flags", [[], WITH_CONFIGS], ids=str)
@pytest.mark.parametrize(
    "key", ["+foo", "++foo", "+refine.foo", "refine", "+device.foo", "+hydra.foo", "++hydra.run.x"]
)
def test_an_unknown_key_is_refused_without_its_value(command, main, flags, key):
    status, _, err = command(main, f"{key}={{key:{SECRET}}}", *flags)
    assert status == 1
    assert f"there is no key {key.lstrip('+')!r}" in err
    assert SECRET not in err


def test_hydras_own_keys_and_a_users_groups_still_pass(command):
    settings = "+case=wide", "device.name=emulator", "+hydra.job.env_set.A_KEY=b", "++hydra.job.name=mine"
    status, out, _ = command(cli.main, *settings, *WITH_CONFIGS, "--cfg", "all")
    assert status == 0
    assert {"columns: 77", "name: emulator", "A_KEY: b", "name: mine"} <= set(map(str.strip, out.splitlines()))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, SECRET) for key in ("refine.key", "++foo", "+device.foo", "+suite.foo", "+sweeps.generated.foo")),
        ("+refine.key", f"{SECRET}=(="),
    ],
)
def test_the_workflow_refuses_them_too(key, value):
    with pytest.raises(InputError, match=r"refine|foo") as caught:
        load_workflow("default", f"{key}={value}")
    assert SECRET not in str(caught.value)
