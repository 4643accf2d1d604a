"""Run a timed job on a GPU that no other such job is using, and only on the model that the job was planned for.

Usage: python -m gsparse.evaluation.stages.gpus MODEL DRIVER COMMAND...
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import NamedTuple

from gsparse.core.errors import DeviceError
from gsparse.evaluation.exits import plain_messages
from gsparse.runtime.devices import gpu_count
from gsparse.runtime.timing import LockBusyError, locked_on_host

VISIBLE = "CUDA_VISIBLE_DEVICES"
PAUSE_S = 0.05


class Card(NamedTuple):
    model: str
    driver: str
    uuid: str


def list_visible_cards() -> list[Card]:
    """List the GPUs without making a context on any, since other jobs may be timing kernels there."""
    if not gpu_count():
        return []
    import cupy
    from cuda.bindings import driver

    from gsparse.runtime.driver import checked

    version = checked(driver.cuDriverGetVersion())
    return [
        Card(
            cupy.cuda.runtime.getDeviceProperties(index)["name"].decode(),
            f"CUDA {version // 1000}.{version % 1000 // 10}",
            bytes(checked(driver.cuDeviceGetUuid(index)).bytes).hex(),
        )
        for index in range(gpu_count())
    ]


def run_on_a_gpu(model: str, driver: str, command: Sequence[str]) -> int:
    """Run a command that sees only one free GPU of this model, as cuda:0, and return its exit status."""
    cards = list_visible_cards()
    fitting = {index: card for index, card in enumerate(cards) if (card.model, card.driver) == (model, driver)}
    if not fitting:
        found = " and ".join(sorted({f"{card.model} with {card.driver}" for card in cards})) or "no GPU"
        raise DeviceError(f"this job was planned for {model} with {driver}, but its host has {found}")
    with claim_card(fitting) as index:
        selector = os.environ[VISIBLE].split(",")[index] if VISIBLE in os.environ else str(index)
        return subprocess.call(command, env=os.environ | {VISIBLE: selector})


@contextmanager
def claim_card(cards: dict[int, Card]) -> Iterator[int]:
    """Wait for the first free GPU, and hold it. The timer's own lock does not cover the work between measurements."""
    for index, card in cycle(cards.items()):
        with ExitStack() as held:
            try:
                held.enter_context(locked_on_host(f"{card.uuid}.job", wait=False))
            except LockBusyError:
                time.sleep(PAUSE_S)
                continue
            yield index
            return


def main() -> None:
    _, model, driver, *command = sys.argv
    with plain_messages():
        status = run_on_a_gpu(model, driver, command)
    raise SystemExit(status)


if __name__ == "__main__":
    main()
