"""Train the study's networks side by side, and pick up where an earlier run stopped."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import ratesim as rs
from ratesim.analyses.studies.emergent_pc.jobs import BATCH_SIZE, LENGTH, MODELS, Job, untrained
from ratesim.analyses.studies.emergent_pc.weights import Trained, load_trained, save_trained
from ratesim.analyses.studies.report import Report
from ratesim.data import image_sequences, sequence_batches


@dataclass(frozen=True)
class Task:
    """A job, and where it runs and writes."""

    job: Job
    result: Path
    checkpoint: Path
    device: str | None


def train_all(
    jobs: Sequence[Job], report: Report, workers: int, device: str | None
) -> dict[Job, Trained]:
    """Train those of `jobs` that the report's folder does not hold yet, and load them all."""
    keys, pixels = {}, {}
    for recipe in {job.recipe for job in jobs}:
        train, _ = recipe.load()
        keys[recipe], pixels[recipe] = recipe.keys(train), train.images[0].size
        del train
    tasks = []
    for job in dict.fromkeys(jobs):
        result, checkpoint = (
            report.path(*(f"training/{key}/{job.name}.{suffix}" for key in keys[job.recipe]))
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
    return {
        task.job: load_trained(task.result, untrained(task.job.model, pixels[task.job.recipe]))
        for task in tasks
    }


def _train_with_progress(tasks: list[Task], workers: int) -> None:
    done = dict.fromkeys(tasks, 0)
    total = sum(task.job.recipe.epochs for task in tasks)
    with tqdm(total=total, desc="Training", unit="epoch", mininterval=1, disable=None) as bar:

        def reached(task: Task, epochs: int) -> None:
            bar.update(epochs - done[task])
            done[task] = epochs
            if epochs == task.job.recipe.epochs:
                bar.write(f"Trained {task.job.name}", file=sys.stderr)

        if min(workers, len(tasks)) == 1:
            for task in tasks:
                _train(task, reached)
        else:
            _train_in_processes(tasks, workers, reached)


def _train(task: Task, reached: Callable[[Task, int], None]) -> None:
    import torch

    job, recipe = task.job, task.job.recipe
    train, test = recipe.load()
    net = untrained(job.model, train.images[0].size, job.seed)
    population = MODELS[job.model].population
    key = f"{population}.x"
    options: dict[str, Any] = {"length": LENGTH, "units": net[population].size}
    held_out = torch.tensor(image_sequences(*test, **options).values, device=task.device)

    def batches(epoch: int) -> Iterator[dict[str, np.ndarray]]:
        reached(task, epoch)
        drawn = sequence_batches(
            *train, batch_size=BATCH_SIZE, shuffled=job.shuffled, seed=(job.seed, epoch), **options
        )
        return ({key: batch} for batch in drawn)

    def validate(module: Any) -> float:
        with torch.no_grad():
            return float(job.loss(module(LENGTH, {key: held_out}, record=list(job.reads))))

    net, history = rs.train(
        net,
        batches,
        job.loss,
        epochs=recipe.epochs,
        lr=recipe.lr,
        schedule=recipe.schedule,
        validate=validate if recipe.full else None,
        checkpoint=task.checkpoint,
        device=task.device,
        seed=job.seed,
        progress=False,
    )
    train_loss = history.loss.groupby("step_epoch").mean().values
    test_loss = history.validation.values if recipe.full else np.empty(0)
    save_trained(task.result, Trained(net, train_loss, test_loss))
    task.checkpoint.unlink(missing_ok=True)
    reached(task, recipe.epochs)


def _train_in_processes(
    tasks: list[Task], workers: int, reached: Callable[[Task, int], None]
) -> None:
    """One single-threaded process for each task. A pool could not be stopped on Ctrl-C."""
    context = multiprocessing.get_context("spawn")
    waiting = list(tasks)
    running: dict[Any, tuple[Task, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                task = waiting.pop(0)
                pipe, end = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(task, end), daemon=True)
                process.start()
                end.close()
                running[pipe] = task, process
            ready: list[Any] = wait(list(running))
            for pipe in ready:
                task, process = running[pipe]
                try:
                    message = pipe.recv_bytes().decode()
                except EOFError:
                    process.join()
                    del running[pipe]
                    if process.exitcode:
                        raise rs.RatesimError(
                            f"The process that trained {task.job.name} ended with status "
                            f"{process.exitcode}. Run again to resume, perhaps with --workers 1."
                        ) from None
                else:
                    if not message.isdigit():
                        raise rs.RatesimError(message)
                    reached(task, int(message))
    finally:
        for _, process in running.values():
            process.terminate()
            process.join()


def _work(task: Task, pipe: Any) -> None:
    """Send the number of finished epochs as they pass, or the text of an error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    import torch

    torch.set_num_threads(1)
    try:
        _train(task, lambda _, epochs: pipe.send_bytes(str(epochs).encode()))
    except BrokenPipeError:
        pass  # The study was killed, so its workers stop too.
    except (rs.RatesimError, OSError) as error:
        pipe.send_bytes(f"Training {task.job.name} failed. {error}".encode())
