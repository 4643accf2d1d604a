import numpy as np
import pytest
import scipy.sparse

from gsparse.core.precision import FP32, FP64
from gsparse.matrices.convert import to_csr

pytestmark = pytest.mark.gpu


def integers(shape, seed):
    rng = np.random.default_rng(seed)
    return scipy.sparse.csr_array(rng.integers(1, 4, shape) * (rng.random(shape) < 0.05))


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("precision", [FP32, FP64], ids=str)
def test_every_algorithm_gives_the_product_twice(precision, repeated):
    import cupy

    from gsparse.ops.spgemm.baselines import repeated_products, single_products

    left, right = integers((300, 200), 0), integers((200, 400), 1)
    a, b = (to_csr(each, precision).moved_to(cupy) for each in (left, right))
    products = int(np.diff(right.indptr)[left.indices].sum())
    algorithms = list((repeated_products if repeated else single_products)(a, b, products))
    assert len(algorithms) == (2 if repeated else 3)
    for algorithm in algorithms * 2:
        offsets, columns, values = (array.get() for array in algorithm.ready()())
        found = scipy.sparse.csr_array((values, columns, offsets), (300, 400))
        assert np.array_equal(found.toarray(), (left @ right).toarray()), algorithm.name
