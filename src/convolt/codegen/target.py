"""One record per vector instruction set: all that a kernel may know about the CPU."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class VectorIsa:
    """The vector width, register count and features of an instruction set."""

    name: str
    lanes: int
    register_count: int
    cache_budget_bytes: int
    """The maximum working set of a task: about half of a core's L2 cache."""
    has_lane_masks: bool = False
    has_fast_permute: bool = False
    """Whether a permute by a register of indices is about as fast as a multiply-add."""

    def select_lane_count(self, channels: int) -> int:
        """Returns the narrowest register width that holds `channels`, or else the widest."""
        return min(self.lanes, max(4, 1 << (channels - 1).bit_length()))


AVX512 = VectorIsa(
    "avx512",
    lanes=16,
    register_count=32,
    cache_budget_bytes=384 << 10,
    has_lane_masks=True,
    has_fast_permute=True,
)
AVX2 = VectorIsa("avx2", lanes=8, register_count=16, cache_budget_bytes=192 << 10)
SSE = VectorIsa("sse", lanes=4, register_count=16, cache_budget_bytes=128 << 10)
NEON = VectorIsa("neon", lanes=4, register_count=32, cache_budget_bytes=384 << 10)
VECTOR_ISAS = (AVX512, AVX2, SSE, NEON)


@dataclass(frozen=True)
class CpuTarget:
    """An LLVM target. Code for any `VectorIsa` runs on any target, at some cost in speed."""

    triple: str
    name: str
    features: str = ""

    @property
    def isa(self) -> VectorIsa:
        features = self.features.split(",")
        if not self.triple.startswith("x86_64"):
            return NEON
        if "+avx512bw" in features and "+avx512vl" in features:
            return AVX512
        return AVX2 if "+avx" in features else SSE


@functools.cache
def get_host_target() -> CpuTarget:
    """Returns the target of this machine's CPU."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        # LLVM cannot list the features on every system; the CPU name then implies them.
        features = ""
    return CpuTarget(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
