"""A file that was changed at random gives a sound result or a one-line error. The changes are seeded."""

import json
import random
import re

import numpy as np
import pytest
import safetensors.numpy

import gsparse
from tests.matrices.test_reading import MTX, RB, SMTX, WRITERS
from tests.test_fixtures import FIXTURES, input_and_result

SLOW = pytest.mark.slow
TEXTS = {"a.mtx": MTX, "symmetric.mtx": MTX.replace(b"general\n2", b"symmetric\n3"), "a.rb": RB, "a.smtx": SMTX}
NUMBERS = [0, 1, 2, 3, 7, 64, 65, -1, 1000, 2**31, 2**32, 2**63, 10**30, 0.5, 1e308, float("nan"), float("inf")]
ODD = [*NUMBERS, None, True, "", "0", "é\n", "\0", [], [[]], {}, {"": 1}]


def seeds(quick, thorough):
    """The quick run's seeds, and more of them under `slow`."""
    slow = pytest.param(range(quick, thorough), marks=SLOW, id="thorough")
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="quick"), slow])


def changed_bytes(content, draw):
    start = draw.randrange(len(content))
    end = start + draw.choice((1, 1, 1, 2, 8))
    number = draw.choice(list(re.finditer(rb"\d+|$", content)))
    return draw.choice(
        [
            content[:start] + draw.randbytes(end - start) + content[end:],
            content[:start] + bytes([content[start] ^ 1 << draw.randrange(8)]) + content[start + 1 :],
            content[:start] + content[end:],
            content[:end] + content[start:],
            content[: number.start()] + str(draw.choice(NUMBERS)).encode() + content[number.end() :],
        ]
    )


def changed_data(data, draw):
    """One item, at any depth, is dropped or replaced. A text that holds JSON counts as that JSON."""
    if isinstance(data, str) and data[:1] in ("[", "{"):
        return json.dumps(changed_data(json.loads(data), draw))
    if not data or not isinstance(data, dict | list) or draw.random() < 0.05:
        return draw.choice(NUMBERS if type(data) is int and draw.random() < 0.7 else ODD)
    keys = list(data) if isinstance(data, dict) else range(len(data))
    (key,) = draw.choices(keys, [len(str(data[key])) + 10 for key in keys])
    data[key] = changed_data(data[key], draw)
    if draw.random() < 0.05:
        del data[key]
    return data


def changed_tensor(tensor, draw):
    if tensor.dtype == np.uint8 and tensor[:1].tobytes() == b"{":
        return np.frombuffer(changed_data(tensor.tobytes().decode(), draw).encode(), np.uint8)
    other = tensor.copy()
    if other.size:
        other.reshape(-1).view(np.uint8)[draw.randrange(other.nbytes)] = draw.choice((0, 127, 128, 255))
    flat = tensor.ravel()
    return draw.choice([other, other, flat[:-1], flat[:0], tensor[None], tensor.view(np.int8), np.array(1.0)])


def write_changed(original, path, draw):
    if draw.random() < 0.15:
        return path.write_bytes(changed_bytes(original.read_bytes(), draw))
    with safetensors.safe_open(original, "numpy") as file:
        metadata, tensors = dict(sorted(file.metadata().items())), safetensors.numpy.load_file(original)
    metadata.pop("checksum", None)  # whoever means harm can compute one
    if draw.random() < 0.5:
        name = draw.choice(sorted(tensors))
        tensors[name] = changed_tensor(tensors[name], draw)
    elif isinstance(changed := changed_data(metadata, draw), dict):
        metadata = {key: str(value) for key, value in changed.items()}
    return safetensors.numpy.save_file(tensors, path, metadata)


def try_each(seeds, attempt):
    refusals = {}
    for seed in seeds:
        try:
            attempt(random.Random(seed))
        except gsparse.Error as error:
            refusals[seed] = str(error)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert refusals
    assert {seed: text for seed, text in refusals.items() if len(text.splitlines()) != 1} == {}


@seeds(40, 1000)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[SLOW] * (".mat" in name)) for name in [*TEXTS, *WRITERS]])
def test_the_readers(tmp_path, name, seeds):
    path = tmp_path / name
    WRITERS.get(name, lambda path: path.write_bytes(TEXTS[name]))(path)
    content = path.read_bytes()
    if name.endswith(".mat"):  # each read starts a process
        seeds = seeds[::20]

    def attempt(draw):
        path.write_bytes(changed_bytes(content, draw))
        matrix = gsparse.read(path)
        matrix.check_format(full_check=True)
        assert matrix.has_canonical_format

    try_each(seeds, attempt)


@seeds(12, 300)
@pytest.mark.filterwarnings("ignore:the saved kernel")
@pytest.mark.parametrize("original", sorted(FIXTURES.glob("*-operator-*.safetensors")), ids=lambda path: path.stem)
def test_the_loader_of_operators(tmp_path, original, seeds):
    def attempt(draw):
        write_changed(original, tmp_path / "a", draw)
        op = gsparse.load(tmp_path / "a", device="emulator", trust_code=True)
        if len(seeds) > 100:  # compiling takes too long for the quick run
            assert (op @ np.ones(op.shape[1])).shape == op.shape[:1]

    try_each(seeds, attempt)


@seeds(12, 300)
@pytest.mark.parametrize("original", sorted(FIXTURES.glob("*-model-*.safetensors")), ids=lambda path: path.stem)
def test_the_loader_of_models(tmp_path, original, seeds):
    pytest.importorskip("transformers")
    from gsparse.torch import load
    from tests.fixtures.make import network

    def attempt(draw):
        write_changed(original, tmp_path / "a", draw)
        load(tmp_path / "a", network() if "network" in original.stem else None, device="cpu")

    try_each(seeds, attempt)


@pytest.mark.parametrize("name", ["v1-operator-fp16-threshold", "v1-model-network-int4"])
def test_no_flipped_bit_changes_a_result_unnoticed(tmp_path, name):
    content, (x, _) = (FIXTURES / f"{name}.safetensors").read_bytes(), input_and_result(FIXTURES / name)

    def result_of(content):
        (tmp_path / "a").write_bytes(content)
        if "operator" in name:
            return gsparse.load(tmp_path / "a", device="emulator") @ x[:, -8:]
        torch = pytest.importorskip("torch")
        from gsparse.torch import load
        from tests.fixtures.make import network

        return load(tmp_path / "a", network(), device="cpu")(torch.from_numpy(x)).detach()

    def attempt(draw):
        flipped = bytearray(content)
        flipped[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        assert np.array_equal(result_of(flipped), expected)

    expected = result_of(content)
    try_each(range(60), attempt)


def test_a_model_with_billions_of_layers_is_refused_before_they_are_built(tmp_path):
    pytest.importorskip("transformers")
    from gsparse.torch import load

    original = FIXTURES / "v1-model-llama.safetensors"
    with safetensors.safe_open(original, "numpy") as file:
        metadata = file.metadata()
    metadata["config"] = json.dumps(json.loads(metadata["config"]) | {"num_hidden_layers": 2**31})
    safetensors.numpy.save_file(safetensors.numpy.load_file(original), tmp_path / "a", metadata)
    with pytest.raises(gsparse.Error, match="num_hidden_layers is 2,147,483,648, and the limit"):
        load(tmp_path / "a", device="cpu")
