"""The configuration of a multi-process training, and the initialization of its JAX cluster."""

import functools
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from convolt.errors import ConvoltError
from convolt.keras_integration.patch_registry import PatchFeature, PatchGroup, Wrap, install_patches

AUTO = "auto"

# When a process sends no heartbeat for this long, JAX terminates the others.
HEARTBEAT_TIMEOUT_SECONDS = 20
INITIALIZATION_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class ClusterConfig:
    coordinator: str
    process_count: int
    rank: int
    local_devices: tuple[int, ...] | None = None

    @classmethod
    def from_options(
        cls, coordinator: str | None, processes: int | None, rank: int | None
    ) -> ClusterConfig:
        """Options that are not given are taken from Slurm or Open MPI."""
        if coordinator is None:
            raise ConvoltError("--processes and --rank need --coordinator HOST:PORT.")
        if coordinator != AUTO and processes is not None and rank is not None:
            return cls(coordinator, processes, rank)
        # JAX exposes what it detects only after it has started to listen on every interface.
        from jax._src.clusters import OmpiCluster, SlurmCluster

        for scheduler in (OmpiCluster, SlurmCluster):
            if scheduler.is_env_present():
                return cls(
                    scheduler.get_coordinator_address(INITIALIZATION_TIMEOUT_SECONDS, None)
                    if coordinator == AUTO
                    else coordinator,
                    scheduler.get_process_count() if processes is None else processes,
                    scheduler.get_process_id() if rank is None else rank,
                    (scheduler.get_local_process_id() or 0,),
                )
        raise ConvoltError(
            "Outside Slurm and Open MPI, give --coordinator HOST:PORT, --processes N and --rank K."
        )

    def __post_init__(self) -> None:
        if self.process_count < 1 or not 0 <= self.rank < self.process_count:
            raise ConvoltError(
                f"--rank counts from 0 and must be below --processes, not {self.rank} of "
                f"{self.process_count}."
            )
        self._parse_coordinator()

    def _parse_coordinator(self) -> tuple[str, int]:
        try:
            address = urlsplit(f"//{self.coordinator}")
            if address.hostname and address.port:
                return address.hostname, address.port
        except ValueError:
            pass
        raise ConvoltError(
            f"--coordinator must be rank 0's HOST:PORT, such as 10.0.0.1:7733, not "
            f"{self.coordinator!r}."
        )

    def find_local_address(self) -> str:
        """This machine's address on the route to the coordinator. No packet is sent."""
        try:
            family, *_, target = socket.getaddrinfo(*self._parse_coordinator())[0]
            if self.rank == 0:
                socket.create_server(target, family=family).close()
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(target)
                return str(route.getsockname()[0])
        except OSError as error:
            action = "listen on" if self.rank == 0 else "resolve"
            raise ConvoltError(
                f"Rank {self.rank} cannot {action} {self.coordinator}: {error}"
            ) from error

    def join_cluster(self) -> None:
        """Wait for all processes. Call it before the first JAX computation."""
        import jax
        from jax.experimental import multihost_utils
        from jaxlib import _jax

        if sys.platform == "linux":
            # Gloo's thread spins on a lock. If it wakes on the lock holder's core, it preempts the
            # holder for a whole time slice, unless both have the SCHED_BATCH policy.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        # By default Gloo listens on the address of the host name: often loopback, which
        # no other machine can reach. JAX has no setting for it.
        bind_hostname = functools.partial(functools.partial, hostname=self.find_local_address())
        patch = Wrap(_jax, "make_gloo_tcp_collectives", bind_hostname)
        install_patches(PatchGroup(PatchFeature.DISTRIBUTED, lambda: [patch]))
        # Otherwise JAX intercepts SIGTERM to allow a checkpoint, which every epoch already writes.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            self.coordinator,
            self.process_count,
            self.rank,
            self.local_devices,
            cluster_detection_method="deactivate",
            initialization_timeout=INITIALIZATION_TIMEOUT_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            coordinator_bind_address=self.coordinator,
        )
        # Gloo connects on first use with a short timeout, so use it while all are synchronized.
        with _discard_stdout():
            multihost_utils.sync_global_devices("joined")


@contextmanager
def _discard_stdout() -> Iterator[None]:
    """Gloo logs from C++ to stdout, which is reserved for results."""
    saved_descriptor = os.dup(1)
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
