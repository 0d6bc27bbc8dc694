"""`convolt train --coordinator`: supervises the training, which runs in a child process.

When a peer is lost, JAX aborts its process from C++, so only a parent can report the failure.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import typer

from convolt.errors import ConvoltError
from convolt.training.distributed.cluster_config import (
    INITIALIZATION_TIMEOUT_SECONDS,
    ClusterConfig,
)
from convolt.training.options import TrainingOptions
from convolt.utils.logging import status_logger

# With the first two codes the worker has logged its error. Any other failure means a lost peer.
_EXIT_INTERNAL_ERROR, _EXIT_USER_ERROR, _EXIT_PEER_LOST = 1, 2, 3
_SHUTDOWN_TIMEOUT_SECONDS = 2


def run_distributed_training(
    cluster: ClusterConfig, train: Callable[[TrainingOptions], None], options: TrainingOptions
) -> None:
    """Call `train(options)` as one rank of a cluster."""
    context = multiprocessing.get_context("spawn")
    joined_event = context.Event()
    with tempfile.TemporaryDirectory(prefix="convolt-") as temporary_directory:
        if cluster.rank > 0:
            options = replace(options, out=temporary_directory, resume=False, quiet=True)
        worker = context.Process(target=_run_worker, args=(cluster, joined_event, train, options))
        worker.start()
        try:
            worker.join()
        except KeyboardInterrupt:
            # The worker also received the interrupt, and is about to log how to resume.
            worker.join(_SHUTDOWN_TIMEOUT_SECONDS)
            raise
        finally:
            worker.kill()
            worker.join()
    if worker.exitcode in (0, _EXIT_INTERNAL_ERROR, _EXIT_USER_ERROR):
        raise typer.Exit(worker.exitcode)
    if not joined_event.is_set():
        raise ConvoltError(
            f"The {cluster.process_count} processes did not connect at {cluster.coordinator}. "
            f"Start them within {INITIALIZATION_TIMEOUT_SECONDS // 60} minutes, each with a "
            "distinct --rank."
        )
    status_logger.error(
        "Error: a process of this training was lost, or stopped with an error of its own. Every "
        "finished epoch is kept on rank 0: start all the processes again with --resume."
    )
    raise typer.Exit(1)


def _run_worker(
    cluster: ClusterConfig,
    joined_event: Any,
    train: Callable[[TrainingOptions], None],
    options: TrainingOptions,
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        if cluster.process_count > 1:
            status_logger.info(f"Rank {cluster.rank} is waiting at {cluster.coordinator}.")
        cluster.join_cluster()
        joined_event.set()
        from convolt.training.distributed import collectives

        with contextlib.suppress(collectives.LeaderFinished):
            train(options)
            collectives.broadcast_completion()
        return
    except (ConvoltError, OSError) as error:
        status_logger.error(f"Error: {error}")
        status = _EXIT_USER_ERROR
    except KeyboardInterrupt:
        status = _EXIT_PEER_LOST
    except Exception as error:
        status = _EXIT_PEER_LOST if _is_communication_error(error) else _EXIT_INTERNAL_ERROR
        if status == _EXIT_INTERNAL_ERROR:
            status_logger.error(traceback.format_exc().rstrip())
    # In a normal exit JAX would wait for peers that wait for this rank's gradients: a deadlock.
    sys.stderr.flush()
    os._exit(status)


def _is_communication_error(error: Exception) -> bool:
    # JAX raises a failed collective as one of several general types.
    return any(word in str(error).lower() for word in ("gloo", "nccl", "coordination"))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(_EXIT_PEER_LOST)
