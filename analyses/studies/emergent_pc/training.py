"""Train the study's networks side by side, and pick up where an earlier run stopped."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import ratesim as rs
from ratesim.analyses.studies.emergent_pc.jobs import Trainable
from ratesim.analyses.studies.emergent_pc.weights import Trained, load_trained, save_trained
from ratesim.analyses.studies.report import Report


@dataclass(frozen=True)
class Task:
    """A job, and where it runs and writes."""

    job: Trainable
    result: Path
    checkpoint: Path
    device: str | None


def train_all(
    jobs: Sequence[Trainable], report: Report, workers: int, device: str | None
) -> dict[Trainable, Trained]:
    """Train those of `jobs` that the report's folder does not hold yet, and load them all."""
    tasks = []
    for job in dict.fromkeys(jobs):
        result, checkpoint = (
            report.path(*(f"training/{key}/{job.name}.{suffix}" for key in job.folders))
            for suffix in ("npz", "resume")
        )
        tasks.append(Task(job, result, checkpoint, device))

    waiting = []
    for task in tasks:
        if task.result.exists():
            print(f"Already trained: {task.result}", file=sys.stderr)
        else:
            waiting.append(task)
    if waiting:
        _train_with_progress(waiting, workers)
    return {task.job: load_trained(task.result, task.job.untrained()) for task in tasks}


def _train_with_progress(tasks: list[Task], workers: int) -> None:
    done = dict.fromkeys(tasks, 0)
    total = sum(task.job.epochs for task in tasks)
    with tqdm(total=total, desc="Training", unit="epoch", mininterval=1, disable=None) as bar:

        def reached(task: Task, epochs: int) -> None:
            bar.update(epochs - done[task])
            done[task] = epochs
            if epochs == task.job.epochs:
                bar.write(f"Trained {task.job.name}", file=sys.stderr)

        if min(workers, len(tasks)) == 1:
            for task in tasks:
                _train(task, reached)
        else:
            _train_in_processes(tasks, workers, reached)


def _train(task: Task, reached: Callable[[Task, int], None]) -> None:
    job = task.job
    lessons = job.lessons(task.device)

    def batches(epoch: int) -> Iterable[dict[str, np.ndarray]]:
        reached(task, epoch)
        return lessons.batches(epoch)

    net, history = rs.train(
        job.untrained(),
        batches,
        lessons.loss,
        epochs=job.epochs,
        checkpoint=task.checkpoint,
        device=task.device,
        progress=False,
        **lessons.options,
    )
    train_loss = history.loss.groupby("step_epoch").mean().values
    test_loss = history.validation.values if lessons.options.get("validate") else np.empty(0)
    save_trained(task.result, Trained(net, train_loss, test_loss))
    task.checkpoint.unlink(missing_ok=True)
    reached(task, job.epochs)


def _train_in_processes(
    tasks: list[Task], workers: int, reached: Callable[[Task, int], None]
) -> None:
    """Single-threaded processes that take task after task. A pool would not stop on Ctrl-C."""
    context = multiprocessing.get_context("spawn")
    waiting = list(tasks)
    processes: dict[Any, Any] = {}
    running: dict[Any, Task] = {}
    try:
        for _ in range(min(workers, len(tasks))):
            pipe, end = context.Pipe()
            process = context.Process(target=_work, args=(end,), daemon=True)
            process.start()
            end.close()
            processes[pipe] = process
        while waiting or running:
            try:
                for pipe in processes:
                    if waiting and pipe not in running:
                        running[pipe] = waiting.pop(0)
                        pipe.send(running[pipe])
                ready: list[Any] = wait(list(running))
                pipe = ready[0]
                message = pipe.recv()
            except (EOFError, ConnectionError):
                processes[pipe].join()
                raise rs.RatesimError(
                    f"The process that trained {running[pipe].job.name} ended with status "
                    f"{processes[pipe].exitcode}. Run again to resume, perhaps with --workers 1."
                ) from None
            if isinstance(message, str):
                raise rs.RatesimError(message)
            reached(running[pipe], message)
            if message == running[pipe].job.epochs:
                del running[pipe]
    finally:
        # An idle worker ends by itself when its pipe closes, and so tidies up.
        for pipe, process in processes.items():
            if pipe in running:
                process.terminate()
            pipe.close()
        for process in processes.values():
            process.join()


def _work(pipe: Any) -> None:
    """For each task, send the number of finished epochs as they pass, or the text of an error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    import torch

    torch.set_num_threads(1)
    try:
        while True:
            task = pipe.recv()
            _train(task, lambda _, epochs: pipe.send(epochs))
    except (EOFError, ConnectionError):
        pass  # The study is over or was killed, so its workers stop too.
    except (rs.RatesimError, OSError) as error:
        pipe.send(f"Training {task.job.name} failed. {error}")
