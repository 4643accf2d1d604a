"""Solves a linear system by conjugate gradients, with all vectors and scalars on the device."""

import math
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from gsparse.api.operator import Operator
from gsparse.core.errors import InputError
from gsparse.core.precision import Precision
from gsparse.matrices.convert import precision_holding
from gsparse.ops.cg.iteration import Iteration, Vectors, check_kernels
from gsparse.runtime.arrays import Library, device_name, gpu_library_of, host_array, library_of, library_on, to_storage

# The host waits for the device after so many iterations, or after this share of those so far if that is more.
FEWEST_AT_ONCE, SHARE_AT_ONCE = 4, 1 / 16
LEAST_SQUARES = 1e-200


def cg(
    A: Operator,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: str | None = None,
) -> tuple[Any, int]:
    """Solve A x = b for a symmetric or Hermitian definite operator, and return x and a status, as SciPy's `cg` does.

    The status is 0 if the norm of b - A x is at most `atol`, or `rtol` times that of b. Otherwise it is the number of
    iterations that were made. `M="jacobi"` preconditions with A's diagonal.
    """
    _check_settings(A, rtol, atol, maxiter, M)
    device, on_gpu = A._device, gpu_library_of(b)
    library, b = (on_gpu, b) if on_gpu else (library_on(device), b if hasattr(b, "shape") else host_array(b, "b"))
    if library.gpu != library_on(device).gpu:
        raise InputError(f"b is on cuda:{library.gpu}, but the operator is on {device_name(device)}")
    if device.capture_id(library.stream()):
        raise InputError("cg waits for the GPU to learn when it is done, so a CUDA graph cannot capture it")
    precision = A._precision
    if library_of(b).dtype_of(b).kind == "c":
        precision = precision_holding(np.result_type(precision.dtype, 1j))

    with device.active():
        check_kernels(device, precision.real)
        place = partial(_place, A.shape[0], precision, library, on_gpu is not None)
        right_side = place(b, "b")
        x = library.copy(right_side if x0 is None else place(x0, "x0"))
        scales = library.from_host(_inverse_diagonal(A, precision)) if M else None
        r, p, q = (library.copy(right_side) for _ in range(3))
        vectors = Vectors(x, r, p, q, scales)
        iteration = partial(Iteration, device, library, vectors, partial(A, vectors.p, out=vectors.q))

        squares = iteration(0.0).start().squares
        if not math.isfinite(squares):
            raise InputError("b holds an infinity or NaN, or its norm overflows")
        limits = np.finfo(precision.dtype)
        if squares < max(LEAST_SQUARES, float(limits.tiny / limits.eps) ** 2) and (squares or b.any()):
            raise InputError(f"b is so small that residuals or their norms would underflow in {precision}: scale it")
        if x0 is None or not squares:
            x[...] = 0
        limit = max(float(atol) * float(atol), float(rtol) * float(rtol) * squares)
        status = _solve(A, right_side, vectors, iteration(limit), limit, maxiter or 10 * A.shape[0])
        x = x if on_gpu else library_of(b).from_host(library.to_host(x))
    return x, status


def _solve(A: Operator, b: Any, vectors: Vectors, iteration: Iteration, limit: float, maxiter: int) -> int:
    """Iterate, and return the status.

    The residual that the iteration updates drifts from the true one. So only the true one counts as success, and the
    iteration starts again from it for as long as that helps.
    """
    done, previous = 0, math.inf
    while True:
        vectors.r[...] = b
        A(vectors.x, out=vectors.r, alpha=-1.0, beta=1.0)
        state = iteration.start()
        if state.squares <= limit:
            return 0
        if done >= maxiter or not state.squares < previous / 4:
            return max(done, 1)
        previous = state.squares
        while not state.stopped and (left := maxiter - done - state.iterations):
            state = iteration.advance(min(max(FEWEST_AT_ONCE, int(SHARE_AT_ONCE * state.iterations)), left))
        done += state.iterations


def _check_settings(A: Any, rtol: Any, atol: Any, maxiter: Any, M: Any) -> None:
    if not isinstance(A, Operator):
        raise InputError(f"cg takes an operator from gsparse.compile, not a {type(A).__name__}")
    if A.shape[0] != A.shape[1]:
        raise InputError(f"cg needs a square matrix, not one of {A.shape[0]} x {A.shape[1]}")
    if A.dtype.itemsize < 4:
        raise InputError(f"cg needs an operator of at least 32 bits, not one in {A._precision}")
    for name, tolerance in ("rtol", rtol), ("atol", atol):
        if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
            raise InputError(f"{name} must be a finite number from 0 up, not {tolerance!r}")
    if maxiter is not None and (not isinstance(maxiter, Integral) or int(maxiter) < 1):
        raise InputError(f"maxiter must be a whole number from 1 up, not {maxiter!r}")
    if M is not None and not (isinstance(M, str) and M == "jacobi"):
        raise InputError("M must be None or \"jacobi\"; SciPy's and CuPy's cg take any preconditioner")


def _place(size: int, precision: Precision, library: Library, on_gpu: bool, vector: Any, role: str) -> Any:
    """Return a vector on the device, flat and contiguous. It may be the caller's own."""
    if not on_gpu:
        vector = library.from_host(to_storage(host_array(vector, role), role, precision))
    elif gpu_library_of(vector) is not library:
        raise InputError(f"{role} must be of b's library and on b's GPU")
    elif library.dtype_of(vector) != precision.dtype:
        raise InputError(f"{role} has type {vector.dtype}, but the system's precision is {precision}: convert it")
    else:
        library.signature(vector)  # This refuses a tensor that needs gradients.
    if tuple(vector.shape) not in ((size,), (size, 1)):
        raise InputError(f"{role} must have shape ({size},), not {tuple(vector.shape)}")
    return library.converted(vector.reshape(size), precision.dtype)


def _inverse_diagonal(A: Operator, precision: Precision) -> np.ndarray:
    with np.errstate(all="ignore"):
        inverse = 1 / A.diagonal().real
    if not np.isfinite(inverse).all():
        raise InputError("A has a zero or NaN on its diagonal, so it is not definite")
    return inverse.repeat(1 + precision.is_complex)
