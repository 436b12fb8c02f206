"""The table of targets: all that the rest of the package knows of an instruction set."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    vector_bytes: int
    registers: int
    panel_vectors: int  # width of the product tile

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    @property
    def features(self) -> str:
        """Beyond the CPU's. Every processor with AVX2 runs a prefetch for writing, or ignores it."""
        return "+prfchw" if self.cpu.startswith("x86-64-v") else ""

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Best first. name: (architecture, features needed, LLVM's CPU, vector bytes, registers, panel vectors)
_TABLE = {
    "avx512": ("x86_64", _AVX512, "x86-64-v4", 64, 32, 4),
    "avx2": ("x86_64", _AVX2, "x86-64-v3", 32, 16, 2),
    "neon": ("aarch64", (), "generic", 16, 32, 4),
    "generic": (None, (), "", 16, 16, 2),
}


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def named(name: str, triple: str | None = None) -> Target:
    """The target `name` for this machine's system, or for that of an LLVM `triple`."""
    return Target(name, triple or llvm.get_process_triple(), *_TABLE[name][2:])


def available() -> list[str]:
    """The targets that this machine can run, best first."""
    host = _architecture(llvm.get_process_triple())
    return [
        name
        for name, (architecture, needs, *_) in _TABLE.items()
        if architecture in (host, None) and all(_host_features().get(feature) for feature in needs)
    ]


@functools.cache
def _host_features() -> dict[str, bool]:
    return dict(llvm.get_host_cpu_features())


@functools.cache
def current() -> Target:
    """The best target that this machine runs and `RECURRA_ISA` allows."""
    names = list(_TABLE)
    cap = os.environ.get("RECURRA_ISA", "").strip().lower() or names[0]
    if cap not in names:
        raise ValueError(f"RECURRA_ISA is {cap!r}; expected one of {', '.join(names)}")
    return named(next(name for name in available() if names.index(name) >= names.index(cap)))


def host_cpu() -> str:
    return str(llvm.get_host_cpu_name())
