"""Solve a Poisson problem on a cubic grid with CuPy's conjugate gradients, or with SciPy's if there is no GPU.

python examples/conjugate_gradients.py [SIDE]
"""

import sys

import numpy as np
import scipy.sparse

import gsparse

try:
    import cupy as xp
    from cupyx.scipy.sparse.linalg import cg

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):  # Without a GPU, gsparse emulates the kernel.
    import numpy as xp
    from scipy.sparse.linalg import cg

side = int(sys.argv[1]) if len(sys.argv) > 1 else 12
line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
A = 27 * scipy.sparse.eye_array(side**3) - scipy.sparse.kron(line, scipy.sparse.kron(line, line))

op = gsparse.compile(A, precision="fp64")
b, iterations = xp.ones(side**3, np.float64), []
x, _ = cg(op, b, rtol=1e-8, callback=lambda x: iterations.append(None))

residual = op(x, out=b.copy(), alpha=-1, beta=1)
print(f"{len(iterations)} iterations, relative residual {float(xp.linalg.norm(residual) / xp.linalg.norm(b)):.1e}")
