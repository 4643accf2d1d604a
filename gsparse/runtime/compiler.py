"""Compiles a source once. An entry is a folder named by a digest of all that decides its binary."""

import hashlib
import os
import re
import resource
import signal
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from gsparse.core.cache import cache_errors, cache_folder
from gsparse.core.errors import CompileError
from gsparse.core.files import atomic_path

INCLUDE = Path(__file__).absolute().parent / "include"


@dataclass(frozen=True)
class Toolchain:
    """A compiler and how it is called."""

    compiler: str
    flags: tuple[str, ...]
    include: tuple[Path, ...]  # the first folder is searched for headers; the others hold what those include
    suffix: str  # of the binary
    language: str = "c++"


@dataclass(frozen=True)
class Entry:
    source: Path
    binary: Path
    log: Path  # what the compiler printed
    seal: Path  # a digest of the other three, written last

    def digest(self) -> bytes:
        return _digest(path.read_bytes() for path in (self.source, self.binary, self.log)).encode()

    def is_whole(self) -> bool:
        try:
            return self.seal.read_bytes() == self.digest()
        except OSError:
            return False


def build(source: str, toolchain: Toolchain) -> Entry:
    """The entry for `source`. Of the threads and processes that ask at once, one compiles and the others wait."""
    folder = cache_folder("kernels") / build_key(source, toolchain)
    entry = Entry(folder / "kernel.cu", folder / f"kernel{toolchain.suffix}", folder / "log.txt", folder / "seal")
    if not entry.is_whole():
        with cache_errors(), FileLock(folder / "lock"):  # which makes the folder
            if not entry.is_whole():
                _compile(source, toolchain, entry)
    return entry


def build_key(source: str, toolchain: Toolchain) -> str:
    """Returns a digest of the source, the headers, the compiler and its flags."""
    return _digest([_fingerprint(toolchain).encode(), source.encode()])


@cache
def query_compiler(compiler: str, option: str) -> str:
    """What a compiler prints for an option such as --version."""
    result = run_compiler([compiler, option])
    if result.returncode:
        raise CompileError(f"`{compiler} {option}` failed: {_cause(result)}")
    return result.stdout.strip()


def _compile(source: str, toolchain: Toolchain, entry: Entry) -> None:
    _write(entry.source, source.encode())
    with atomic_path(entry.binary) as draft:
        # nvcc splits paths at commas, and hands them to a shell: even the whole path of a source in its own folder.
        folder = entry.binary.parent
        output = str(draft.relative_to(folder))
        command = [toolchain.compiler, *toolchain.flags, "-x", toolchain.language, "-", "-o", output]
        named = f'#line 1 "{entry.source.name}"\n{source}'
        result = run_compiler(command, folder, named, CPATH=str(toolchain.include[0]))
        _write(entry.log, result.stdout.encode())
        if result.returncode:
            name = Path(toolchain.compiler).name
            raise CompileError(f"{name} refused {entry.source}: {_cause(result)} (log: {entry.log})")
    _write(entry.seal, entry.digest())


def _cause(result: subprocess.CompletedProcess[str]) -> str:
    complaint = re.search(r"^.*\b(error|fatal)( #\S+)? *:.*$", result.stdout, re.MULTILINE)
    return complaint[0].strip() if complaint else f"exit status {result.returncode}"


@cache
def _fingerprint(toolchain: Toolchain) -> str:
    """Holds no path, so that a cache still serves after it has been copied to another machine."""
    headers = [path for folder in toolchain.include for path in sorted(folder.rglob("*.*")) if path.name[0] != "."]
    words = [
        query_compiler(toolchain.compiler, "--version"),
        os.uname().machine,
        *toolchain.flags,
        *(h.name for h in headers),
    ]
    return _digest([*map(str.encode, words), *map(Path.read_bytes, headers)])


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:32]


def _write(path: Path, content: bytes) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(content)


TIME_LIMIT_S = 120


def run_compiler(
    command: Sequence[str], folder: Path | None = None, source: str = "", **variables: str
) -> subprocess.CompletedProcess[str]:
    """Its exit status and all that it printed. `source` is its standard input; `variables` join its environment."""
    with _start(command, folder, variables) as compiler:
        try:
            # Ends a spinning compiler even if this process is killed first. Its stages inherit the limit.
            with suppress(OSError):
                resource.prlimit(compiler.pid, resource.RLIMIT_CPU, (2 * TIME_LIMIT_S, 2 * TIME_LIMIT_S))
            printed, _ = compiler.communicate(source, timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            place = f" in {folder}" if folder else ""
            raise CompileError(f"{Path(command[0]).name} did not finish within {TIME_LIMIT_S} s{place}") from None
        finally:
            if compiler.returncode is None:
                os.killpg(compiler.pid, signal.SIGKILL)  # the group, because the work is done in its children
    return subprocess.CompletedProcess(command, compiler.returncode, printed)


def _start(command: Sequence[str], folder: Path | None, variables: dict[str, str]) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables | {"LC_ALL": "C"},  # the output is parsed, and the version is part of a key
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}; is it installed and on PATH?") from None
