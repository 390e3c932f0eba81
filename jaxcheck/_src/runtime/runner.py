"""Collection of the results of a batched run, with retries, progress and checkpoints."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxcheck._src.core.types import PyTree
from jaxcheck._src.runtime.batching import BatchProgram, Indices
from jaxcheck._src.runtime.checkpoint import Checkpoint
from jaxcheck._src.runtime.compilation import Program
from jaxcheck._src.runtime.distributed import get_process_position, require_agreement

_MAX_UNABBREVIATED_COUNT = 9999  # the progress bar shows larger totals with an SI prefix


class BatchRunner:
    """A table with one row of a program's outputs for each dataset.

    Args:
        program: Program for one dataset, whose outputs define the columns.
        num_datasets: Number of rows.
        devices: Devices to run on.
        progress: Whether the first process shows a progress bar.
    """

    def __init__(
        self, program: Program, num_datasets: int, devices: Sequence[jax.Device], *, progress: bool
    ) -> None:
        columns = [np.zeros((num_datasets, *x.shape), x.dtype) for x in program.outputs]
        self._results = jax.tree.unflatten(program.output_tree, columns)
        self._attempt_counts = np.zeros(num_datasets, np.uint8)
        self._devices = devices
        self._checkpoint: Checkpoint | None = None
        self._is_first_process = get_process_position(devices).process_index == 0
        self._shows_progress = progress and self._is_first_process

    @property
    def results(self) -> PyTree:
        """The latest outputs of each dataset; zeros for one that has not run."""
        return self._results

    def attach_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Resume from `checkpoint` if its file exists, and save to it from now on."""
        stored_state = checkpoint.resume()
        if stored_state is not None:
            self._attempt_counts, self._results = stored_state
        total_attempts = int(self._attempt_counts.sum())
        require_agreement(
            total_attempts, self._devices, "the checkpoint: put it on a file system that they share"
        )
        if self._is_first_process:
            self._checkpoint = checkpoint
            if stored_state is None:  # an unwritable path then fails before any computation
                checkpoint.save(self._attempt_counts, self._results)

    def run(
        self,
        first_program: BatchProgram,
        retry_builders: Sequence[Callable[[], BatchProgram]],
        has_failed: Callable[[PyTree], np.ndarray],
    ) -> PyTree:
        """Run all unfinished datasets, and then retry those that failed.

        Args:
            first_program: Program of the first attempt.
            retry_builders: For each further attempt, a function that builds its program. It is
                called only if some dataset needs that attempt.
            has_failed: Maps the results to one boolean for each dataset.

        Returns:
            The outputs of each dataset's last attempt.
        """
        # The first attempt runs in index order, so the finished datasets are a prefix.
        pending = range(np.count_nonzero(self._attempt_counts), len(self._attempt_counts))
        if pending:
            self._run_attempt(first_program, pending, 1)
        for previous_attempt, build_program in enumerate(retry_builders, 1):
            needs_retry = (self._attempt_counts == previous_attempt) & has_failed(self._results)
            failed_indices = np.flatnonzero(needs_retry)
            if len(failed_indices):
                self._run_attempt(build_program(), failed_indices, previous_attempt + 1)
        return self._results

    def _run_attempt(self, program: BatchProgram, indices: Indices, attempt: int) -> None:
        columns = jax.tree.leaves(self._results)
        total = len(self._attempt_counts) if attempt == 1 else len(indices)
        with tqdm(
            desc=f"retry {attempt - 1}" if attempt > 1 else None,
            disable=not self._shows_progress,
            total=total,
            initial=total - len(indices),
            unit=" datasets",
            unit_scale=total > _MAX_UNABBREVIATED_COUNT,
        ) as progress_bar:
            for chunk, outputs in program.run_datasets(indices, self._devices):
                rows = slice(chunk.start, chunk.stop) if isinstance(chunk, range) else chunk
                for column, output in zip(columns, outputs, strict=True):
                    column[rows] = output
                self._attempt_counts[rows] = attempt
                progress_bar.update(len(chunk))
                is_last_chunk = chunk[-1] == indices[-1]
                if self._checkpoint is not None and (self._checkpoint.is_due or is_last_chunk):
                    self._checkpoint.save(self._attempt_counts, self._results)
