import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from omegaconf import OmegaConf

from gsparse.core.errors import InputError
from gsparse.matrices.sources import Source, expand, load, parse_source


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    Path("empty").mkdir()
    for name in ("mine/b.v2.mtx", "mine/a copy.mtx.gz", "mine/._b.mtx", "mine/plain", "12:30.mtx"):
        Path(name).write_text("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 7\n")
    safetensors.numpy.save_file({"mlp.up": np.eye(2), "mlp.down": np.eye(3)}, "model.safetensors")


@pytest.mark.parametrize(
    ("text", "name", "nnz"),
    [
        ("mine/b.v2.mtx", "b.v2", 1),
        ("mine/plain", "plain", 1),
        ("12:30.mtx", "12_30", 1),
        ("model.safetensors:mlp.down", "model.mlp.down", 3),
    ],
)
def test_a_file_loads_from_any_folder(monkeypatch, text, name, nnz):
    source = parse_source(text)
    monkeypatch.chdir("empty")
    assert (source.name, source.kind, load(source).nnz) == (name, "file", nnz)


def test_a_collection_name_needs_no_network_until_it_is_loaded(site):
    source = parse_source("HB/tiny")
    assert (source, site.requests) == (Source("tiny", "suitesparse", "HB/tiny"), [])
    assert load(source).nnz == 4


@pytest.mark.parametrize("text", ["data/a.mtx", "mine/absent", "a/b/c", "tiny", "absent.safetensors:w", "~nobody0/a"])
def test_a_missing_file_is_no_download(text):
    with pytest.raises(InputError, match=f"^{text}: no such file"):
        parse_source(text)


@pytest.mark.parametrize("form", [dict, OmegaConf.create])
def test_a_suite_with_every_key(site, form):
    suite = {
        "suitesparse": ["HB/tiny"],
        "filter": {"rows": [None, 10]},
        "files": "model.safetensors:mlp.up",
        "folders": ["mine"],
        "generators": {"primes": {"generator": "trefethen", "size": 2e1}},
    }
    sources = expand(form(suite))
    assert [source.name for source in sources] == ["HB_tiny", "SNAP_tiny", "model.mlp.up", "a_copy", "b.v2", "primes"]
    assert site.requests == ["/files/ssstats.csv"]
    restored = [Source(**json.loads(json.dumps(dataclasses.asdict(source)))) for source in sources]
    assert set(restored) == set(sources)
    assert [load(source).nnz for source in restored] == [4, 4, 2, 1, 1, 158]


def test_unset_keys_select_nothing():
    assert expand({"files": None, "suitesparse": [], "filter": {"rows": None, "groups": [], "seed": 0}}) == []


@pytest.mark.parametrize(
    ("suite", "cause"),
    [
        ({"file": []}, "no key 'file'"),
        ({"files": ["HB/tiny"]}, "no such file"),
        ({"files": ["mine"]}, "a folder"),
        ({"files": {"a": "b"}}, "must be a list"),
        ({"folders": ["absent"]}, "no such folder"),
        ({"folders": ["empty"]}, "holds no matrix file"),
        ({"suitesparse": ["tiny"]}, "Group/Name"),
        ({"files": ["mine/b.v2.mtx"], "folders": ["mine"]}, "two matrices of the suite are named 'b.v2'"),
        ({"generators": ["arrow"]}, "must be a mapping"),
        ({"generators": {"a": {"size": 3}}}, "a: expected a generator"),
        ({"generators": {"a": {"generator": "arrow"}}}, "a: generator arrow needs size"),
        ({"generators": {"a/b": {"generator": "arrow", "size": 3}}}, "name may hold"),
    ],
)
def test_refusals(suite, cause):
    with pytest.raises(InputError, match=cause):
        expand(suite)
