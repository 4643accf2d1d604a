"""Checks this folder's kernels on small inputs. Each function raises WrongKernelError if its kernel is wrong."""

from dataclasses import replace

import numpy as np

from gsparse.core.precision import Precision
from gsparse.core.xp import Array, to_host
from gsparse.ops.experts import directory, launch, predictor
from gsparse.ops.spmm.product_check import DEPTH, ROWS, sample_matrix
from gsparse.ops.spmm.tiles.encoding import TilesEncoding, encode
from gsparse.runtime.checks import ensure_checked, is_within_rounding, sample_values
from gsparse.runtime.device import Device, address_of

CALLS, TOKENS = 12, 2  # The directory's check makes so many calls, of so many tokens each.


def check_directory(device: Device, layers: int, experts: int, policy: str) -> None:
    """Check that the kernel takes the decisions of the host's directory, in a cache so small that it evicts."""
    kernel = launch.Directory(device, layers, experts, policy)

    def is_right(stream: int) -> bool:
        rng, used = np.random.default_rng(0), min(layers, 3)
        chosen = rng.choice(rng.permutation(experts)[:6], (CALLS, TOKENS, 2))
        if policy == "predictor":
            weights = np.zeros(predictor.shape_for(layers, experts), np.float32)
            weights[:used] = rng.random(weights[:used].shape, np.float32) / 4
            table = directory.Policy.predicting(weights).table
        else:
            table = rng.integers(0, CALLS, (CALLS, experts), np.int32)
        count = min(2 * TOKENS + 1, layers * experts)
        reference = directory.Directory(layers, experts, count, directory.Policy(policy, table))  # type: ignore[arg-type]
        state, device_table, choices, slots = (
            device.xp.array(each)
            for each in (reference.state.reshape(1).view(np.uint8), table, chosen, np.zeros(chosen.shape, np.int32))
        )
        expected = []
        for call, each in enumerate(chosen):
            addresses = list(map(address_of, (state, device_table, choices[call], slots[call])))
            kernel(addresses, (len(table), count, call % used, TOKENS, each.size, 0, experts), stream)
            decision = reference.decide(call % used, each, range(experts))
            expected.append(decision.slots)
        found = to_host(state).view(reference.state.dtype)[0]
        copies = (found[kind]["items"][: found[kind]["count"]].tolist() for kind in ("demanded", "guessed"))
        return (
            np.array_equal(to_host(slots), expected)
            and all(
                np.array_equal(found[name], reference.state[name])
                for name in ("hits", "misses", "slot_of", "expert_in")
            )
            and list(copies) == [list(map(list, each)) for each in decision[1:]]
        )

    ensure_checked(device, [kernel.source], f"the expert cache's directory for the policy {policy}", is_right)


def check_copier(device: Device) -> None:
    def is_right(stream: int) -> bool:
        piece = 16 * launch.COPY_THREADS * launch.COPIES_IN_FLIGHT
        experts = [_host_bytes(device, (3, size)) for size in (2 * piece + 48, piece // 2)]
        slots = [device.xp.zeros((2, each.shape[1]), np.uint8) for each in experts]
        copies = device.xp.asarray(np.array([2, 2, 0, 0, 1], np.int32))  # Experts 2 and 0 go to slots 0 and 1.
        pairs = list(zip(experts, slots, strict=True))
        matrices = (launch.Matrices(address_of(host), address_of(own), host.shape[1]) for host, own in pairs)
        launch.copier(device, address_of(copies), *matrices)(stream)
        return all(np.array_equal(to_host(own), host[[2, 0]]) for host, own in pairs)

    ensure_checked(device, [launch.copier_source()], "the expert cache's copies", is_right)


def check_locker(device: Device) -> None:
    def is_right(stream: int) -> bool:
        lock = device.xp.zeros(1, np.uint32)
        launch.locker(device, address_of(lock))(stream)
        return to_host(lock).tolist() == [1]

    ensure_checked(device, [launch.locker_source()], "the expert cache's lock", is_right)


def check_dense_products(device: Device, shape: tuple[int, int], precision: Precision) -> None:
    """Check the kernel for dense experts on their first rows, since its source fixes their shape."""

    def is_right(stream: int) -> bool:
        stored, weights = sample_values((2, min(shape[0], 2 * launch.GRAIN), shape[1]), precision, 0)
        pool = device.xp.asarray(stored.reshape(2, -1).view(np.uint8))
        products = launch.DenseProducts(device, shape, precision, pool, rows=weights.shape[1])
        return _routes_correctly(products, weights, shape[0], precision, device, stream)

    ensure_checked(device, [launch.dense_source(shape, precision)], f"dense experts in {precision}", is_right)


def check_tile_products(device: Device, layout: TilesEncoding, columns: int) -> None:
    """Check the kernel for compressed experts that serves a choice with so many columns."""
    plan, source = launch.tile_kernel(layout, columns)

    def is_right(stream: int) -> bool:
        matrix = sample_matrix((ROWS, DEPTH), layout.precision, plan.name, plan.quantize)
        encoding, weights = encode(matrix, layout.format), matrix.to_scipy().toarray().astype(np.float64)
        slots = np.zeros((2, -(-encoding.data.nbytes // 128) * 128), np.uint8)
        slots[:, : encoding.data.nbytes] = encoding.data
        pool = device.xp.asarray(slots)
        products = launch.TileProducts(device, replace(encoding, data=None), pool)
        if columns <= launch.NARROW_PANEL:
            return _routes_correctly(products, np.stack([weights] * 2), ROWS, layout.precision, device, stream)
        stored, wide = sample_values((4 * launch.NARROW_PANEL + 3, DEPTH), layout.precision, 2)
        slot, x = device.xp.asarray(np.ones(1, np.int32)), device.xp.asarray(stored)
        y = _full_of_nan((len(x), ROWS), layout.precision, device)
        products(address_of(slot), address_of(x), address_of(y), 1, 1, stream, len(x))
        return is_within_rounding(y, wide @ weights.T, abs(wide) @ abs(weights.T), layout.precision)

    ensure_checked(device, [source], f"experts as {plan}", is_right)


def _routes_correctly(
    products: launch.DenseProducts | launch.TileProducts,
    weights: np.ndarray,
    rows: int,
    precision: Precision,
    device: Device,
    stream: int,
) -> bool:
    """Return whether the products are right for two tokens, two slots and four choices, of which one has no slot."""
    chosen = np.array([1, 0, directory.NONE, 1], np.int32)
    stored, wide = sample_values((2, weights.shape[2]), precision, 2)
    slots, x, y = device.xp.asarray(chosen), device.xp.asarray(stored), _full_of_nan((4, rows), precision, device)
    products(address_of(slots), address_of(x), address_of(y), 4, 2, stream)
    terms = weights[chosen] * (chosen != directory.NONE)[:, None, None] * wide.repeat(2, axis=0)[:, None]
    return is_within_rounding(to_host(y)[:, : weights.shape[1]], terms.sum(axis=2), abs(terms).sum(axis=2), precision)


def _full_of_nan(shape: tuple[int, int], precision: Precision, device: Device) -> Array:
    return device.xp.asarray(precision.pack(np.full(shape, np.nan)))


def _host_bytes(device: Device, shape: tuple[int, int]) -> np.ndarray:
    """Return random bytes in host memory that the device can read."""
    random = np.random.default_rng(shape).integers(0, 256, shape, np.uint8)
    if device.emulated:
        return random
    pinned = np.ndarray(shape, np.uint8, device.xp.cuda.alloc_pinned_memory(random.nbytes))
    pinned[...] = random
    return pinned
