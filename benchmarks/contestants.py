"""Simulators in processes of their own, which take turns at being timed."""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path

from peers.protocol import MARK

ROUNDS = 7
PAUSE = 0.2  # seconds, for the last simulator's threads to stop spinning


class Contestant:
    """A script of `peers/`, which has built a workload and times it on request."""

    def __init__(self, python, script, *arguments, **environment):
        self.times = []
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name("peers") / f"{script}.py", *map(str, arguments)],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
            env=os.environ | environment,
        )  # fmt: skip
        self.row = self._reply()

    def time(self):
        if "first_seconds" not in self.row:
            return
        time.sleep(PAUSE)
        print(file=self._process.stdin, flush=True)
        reply = self._reply()
        if "failed" in reply:
            self.row = reply
            return
        self.times.append(reply["run_seconds"])
        self.row["seconds"] = min(self.times) * reply["scale"]
        self.row["median_seconds"] = statistics.median(self.times) * reply["scale"]

    def close(self):
        self._process.communicate()

    def _reply(self):
        last = ""
        for line in self._process.stdout:
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
            last = line.strip() or last
        return {"failed": last}


def race(contestants, tolerance, rounds=ROUNDS):
    """The rows of those that can run a workload. Each one's check must be near the first's."""
    for _ in range(rounds):
        for contestant in contestants.values():
            contestant.time()
    rows, expected = {}, None
    for name, contestant in contestants.items():
        contestant.close()
        if "failed" in contestant.row:
            raise SystemExit(f"{name} failed: {contestant.row['failed']}")
        if "unsupported" not in contestant.row:
            check = contestant.row["check"]
            expected = check if expected is None else expected
            if not abs(check - expected) <= tolerance * abs(expected):
                raise SystemExit(f"{name} gives {check}, but {next(iter(rows))} {expected}.")
            rows[name] = contestant.row
    return rows
