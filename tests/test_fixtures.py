"""Files that earlier releases saved. If one fails to open, fix the loader: never make the file again."""

import re
from pathlib import Path

import numpy as np
import pytest

import gsparse
from gsparse.core.precision import PRECISIONS

FIXTURES = Path(__file__).parent / "fixtures"


def fixtures(kind):
    paths = sorted(FIXTURES.glob(f"v*-{kind}*.safetensors"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def input_and_result(path):
    with np.load(path.with_suffix(".npz")) as arrays:
        return arrays["x"], arrays["y"]


@fixtures("operator")
def test_an_operator_has_every_weight(path, device_name):
    op = gsparse.load(path, device=device_name, trust_code=False)
    x, y = input_and_result(path)
    assert op.dtype == PRECISIONS[path.stem.split("-")[2]].dtype
    assert np.array_equal((op @ x).astype(np.float64), y)


@fixtures("operator")
def test_the_manual_reads_an_operator_without_gsparse(path):
    manual, names = (FIXTURES.parents[1] / "docs/reference/files.md").read_text("utf-8"), {}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1], names)
    x, y = input_and_result(path)
    if "threshold" in path.stem:
        x = x * (abs(x) > 1)
    assert np.array_equal(names["matrix_in"](path) @ x, y)


@fixtures("")
def test_read_does_not_take_a_bitmap_for_the_matrix(path):
    with pytest.raises(gsparse.Error, match=r"saved (operator, which gsparse|model, which gsparse.torch).load opens"):
        gsparse.read(path)


def test_a_stored_zero_is_still_an_entry():
    op = gsparse.load(FIXTURES / "v1-operator-fp64-bitmap.safetensors", device="emulator")
    op.update_values(np.ones(7**3))
    assert (op @ np.eye(27)).sum() == 7**3


def test_saved_code_is_still_recognised():
    path = FIXTURES / "v1-operator-fp32-code.safetensors"
    with pytest.raises(gsparse.Error, match="trust_code"):
        gsparse.load(path, device="emulator")
    with pytest.warns(UserWarning, match="another device"):
        gsparse.load(path, device="emulator", trust_code=True)


@fixtures("model")
def test_a_model_gives_the_results_that_it_gave(path):
    torch = pytest.importorskip("torch")
    from gsparse.torch import load
    from tests.fixtures.make import network

    if "network" not in path.stem:
        pytest.importorskip("transformers")
    model = load(path, network() if "network" in path.stem else None, device="cpu")
    x, y = input_and_result(path)
    with torch.no_grad():
        result = model(torch.from_numpy(x))
    result = getattr(result, "logits", result)
    assert ("CachedExperts" if "experts" in path.stem else "SparseLinear") in str(model)
    np.testing.assert_allclose(result.float(), y, rtol=0, atol=4 * torch.finfo(result.dtype).eps * abs(y).max())


@fixtures("model-network")
def test_a_state_dict_gives_the_results_that_it_gave(path):
    """A state_dict has the very tensors of a saved model."""
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    from tests.fixtures.make import network, pruned

    pruned(model := network())
    model.load_state_dict(load_file(path))
    x, y = input_and_result(path)
    np.testing.assert_allclose(model(torch.from_numpy(x)).detach(), y, rtol=0, atol=4e-3 * abs(y).max())
