"""One list of fields gives a struct's declaration and its bytes, and the compiler agrees with both."""

import struct

import numpy as np
import pytest

from gsparse.core.launch import Field, Launch, LaunchConfig, Struct
from gsparse.runtime.device import address_of

PAIR = Struct("Pair", Field("u16", "small"), Field("double", "wide", "follows six bytes of padding"))
PARAMS = Struct(
    "Params",
    Field("double*", "out", "one for each member"),
    Field("u32", "first, second, third"),
    Field("Pitch", "pitch", stored_as="i64", align=8),
    Field(PAIR, "pairs", length=3),
    Field("int", "last"),
)
VALUES = {"first": 1, "second": 2, "third": 3, "pitch": 4, "pairs": [(5, 6.5), {"wide": 8.5, "small": 7}], "last": -9}


def test_a_kernel_reads_what_the_host_packed(device):
    members = [scalar.path for scalar in PARAMS.scalars[1:]]
    source = f"""#include "device.cuh"
        using Pitch = u32;
        struct Pair {{\n{PARAMS.members("Pair")}\n}};
        struct Params {{\n{PARAMS.members("Params")}\n}};
        static_assert(sizeof(Params) == {PARAMS.size});
        extern "C" __global__ void entry(const Params p) {{
          {" ".join(f"p.out[{index}] = p.{path};" for index, path in enumerate(members))}
        }}"""
    out = device.xp.full(len(members), np.nan)
    launch = Launch(source, LaunchConfig((1, 1, 1), 1), PARAMS, VALUES).with_values(out=address_of(out))
    device.launcher(launch.source, launch.config)(launch.pack(), 0)
    assert out.tolist() == [1, 2, 3, 4, 5, 6.5, 7, 8.5, 0, 0, -9]


def test_the_declaration_keeps_its_comments():
    assert PARAMS.members("Pair") == "  u16 small;\n  double wide;  // follows six bytes of padding"


def test_a_float_that_is_too_large_becomes_infinite():
    assert Struct("Params", Field("float", "alpha")).pack({"alpha": 1e300}) == np.float32(np.inf).tobytes()


def test_a_run_may_start_between_aligned_members():
    whole = PARAMS.pack(VALUES | {"out": 0})
    assert PARAMS.packer("second", "third", "pitch")(2, 3, 4) == whole[12:32]


def test_pointers_are_recognisable():
    assert [scalar.path for scalar in PARAMS.scalars if scalar.is_pointer] == ["out"]


def test_runs_of_members_concatenate_to_the_whole():
    head = PARAMS.packer("out", "first", "second", "third")(64, 1, 2, 3)
    tail = PARAMS.pack({name: VALUES[name] for name in ("last", "pairs", "pitch")})
    assert head + tail == PARAMS.pack(VALUES | {"out": 64})
    assert len(head + tail) == PARAMS.size
    assert PARAMS.unpack(head + tail)["pairs"][1] == VALUES["pairs"][1]
    assert PARAMS.pack(PARAMS.unpack(head + tail)) == head + tail


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"first": 1, "third": 3}, ValueError),
        ({"fourth": 4}, KeyError),
        ({"pairs": [(1,)]}, ValueError),
        ({"pairs": [(1, 2)] * 4}, struct.error),
        ({"first": -1}, struct.error),
    ],
)
def test_values_that_do_not_fit_are_refused(values, error):
    with pytest.raises(error):
        PARAMS.pack(values)
