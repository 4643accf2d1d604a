import pytest

from gsparse.core.precision import BF16, FP16
from gsparse.matrices.pruning import pruned_weights
from gsparse.matrices.quantisation import parse_quantisation, quantise
from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.baselines import runners
from gsparse.runtime.devices import open_device
from tests.planning import bench_for

pytestmark = pytest.mark.gpu


def weights(name, precision=BF16):
    pytest.importorskip("torch")
    return quantise(pruned_weights(256, 1024, "random", 0.3, precision), parse_quantisation(name))


@pytest.mark.parametrize(("name", "columns"), [("int4", 1), ("int4-g128", 19)])
def test_every_packing_is_right_eagerly_and_in_the_timed_graph(name, columns):
    bench = bench_for(weights(name), Problem(columns, "column"), open_device("cuda"))
    measurements = [bench.measure(each) for each in runners("torch_int4", bench.operation.matrix, columns, "column")]
    assert [(each.failure, each.time_us is None) for each in measurements] == [("", False)] * 3


@pytest.mark.parametrize(("name", "precision"), [("int8", BF16), ("int4", FP16), ("int4-g192", BF16)])
def test_other_formats_have_no_contender(name, precision):
    assert list(runners("torch_int4", weights(name, precision), 1, "column")) == []
