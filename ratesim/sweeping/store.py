"""A sweep on disk: a folder of finished parts, which one file replaces when all are there.

Only the calling process reads and writes these, so workers need no shared file system.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xarray as xr

from ratesim.errors import RatesimError
from ratesim.storage import fingerprint, format1
from ratesim.storage.files import PathLike, as_path, check_netcdf_name
from ratesim.storage.netcdf import Damaged, format_attrs, reading, write_tree
from ratesim.storage.store import Store
from ratesim.sweeping.table import POINT, Results

_PART_NAME = re.compile(r"[0-9a-f]{16}-\d+-\d+\.nc")
_WAYS_OUT = "Choose another path for to=, or pass overwrite=True to replace it."


def stored_files(path: PathLike) -> list[Path]:
    """The result, and one of the parts."""
    file = as_path(path)
    return [file, *sorted(file.with_name(f"{file.name}.parts").glob("*.nc"))[:1]]


class SweepStore(Store):
    """The parts of a call with overwrite=True say which file it `replaces`, so that it resumes."""

    def __init__(
        self, path: PathLike, aspects: Mapping[str, Any], lags: Collection[int], overwrite: bool
    ) -> None:
        super().__init__(path, "sweep", aspects, lags)
        self._kind = "sweep" if aspects["reduce"] else "recording"
        self._folder, self._overwrite = self.path.with_name(f"{self.path.name}.parts"), overwrite
        if self._folder.exists() and not self._folder.is_dir():
            raise RatesimError(f"'{self._folder}' is in the way of the sweep's folder of parts.")
        if overwrite or not (self.path.exists() or self._folder.exists()):
            check_netcdf_name(self.path)
        self._replaces = str(self.path.stat().st_mtime_ns) if self.path.exists() else "nothing"

    def finished(self) -> tuple[str, xr.DataTree] | None:
        """The form and the result, if this same sweep has run to its end before."""
        for file in self._part_files()[:1] if self.path.exists() else ():
            with suppress(RatesimError), reading(file, "sweep part") as part:
                if part.attrs.get("replaces") == self._replaces and not self.changes(part):
                    self._overwrite = True
        if self._overwrite or not self.path.exists():
            return None
        try:
            with reading(self.path, self._kind) as tree:
                changed = self.changes(tree)
        except RatesimError as error:
            raise RatesimError(f"{error} {_WAYS_OUT}") from error
        if "sweep" not in tree.attrs:
            raise RatesimError(f"'{self.path}' already exists, and is not a sweep. {_WAYS_OUT}")
        _refuse(changed, self.path, tree)
        self.take_up(tree)
        added = ["sweep", "sweep_form", *(format_attrs("sweep") if self._kind == "sweep" else ())]
        attrs = {name: tree.attrs.pop(name) for name in added}
        tree.attrs |= json.loads(tree.attrs.pop("sweep_shadowed", "{}"))
        self._remove_parts()
        return attrs["sweep_form"], tree

    def parts(self) -> Iterator[Results]:
        """The parts that an earlier call finished. One that was damaged since is done again."""
        for file in self._part_files():
            try:
                with reading(file, "sweep part") as tree:
                    _refuse(self.changes(tree), self._folder, tree)
                    results = _as_results(tree)
            except RatesimError as error:
                if not (self._overwrite or isinstance(error, Damaged)):
                    raise
                file.unlink()
                continue
            # Only a call with overwrite=True leaves parts beside a file.
            if self._overwrite and not ("replaces" in tree.attrs or self.path.exists()):
                file.unlink()
            else:
                self.take_up(tree)
                yield results

    def keep(self, results: Results) -> None:
        points = results.points
        attrs = self._attrs("sweep part", results.form) | {"first_point": points.start}
        attrs |= {"replaces": self._replaces} if self._overwrite else {}
        nodes = {"/": xr.Dataset({"diverged": (POINT, results.diverged)}, attrs=attrs)}
        # Side by side, since a tree would have the children inherit their parents' coordinates.
        nodes["/"].attrs["paths"] = json.dumps(list(results.nodes))
        nodes |= {f"node {n}": node for n, node in enumerate(results.nodes.values())}
        try:
            self._folder.mkdir(exist_ok=True)
        except OSError as error:
            raise RatesimError(f"Could not make '{self._folder}': {error}.") from error
        file = self._folder / f"{self._key}-{points.start}-{points.stop}.nc"
        write_tree(xr.DataTree.from_dict(nodes), file, overwrite=True)

    def finish(self, form: str, result: xr.DataTree) -> None:
        stored, attrs = result.copy(), self._attrs(self._kind, form)
        shadowed = {name: result.attrs[name] for name in attrs if name in result.attrs}
        stored.attrs = result.attrs | attrs | {"sweep_shadowed": json.dumps(shadowed, default=int)}
        write_tree(stored, self.path, self._overwrite)
        self._remove_parts()

    def _attrs(self, kind: str, form: str) -> dict[str, Any]:
        return self.attrs(kind) | {"sweep_form": form}

    @property
    def _key(self) -> str:
        return fingerprint(self.identity)[:16]

    def _part_files(self) -> list[Path]:
        return sorted(file for file in self._folder.glob("*.nc") if _PART_NAME.fullmatch(file.name))

    def _remove_parts(self) -> None:
        for file in self._folder.glob(f"{self._key}-*.nc"):
            file.unlink(missing_ok=True)
        if not self._part_files():
            for scratch in self._folder.glob(f".{'[0-9a-f]' * 32}.tmp"):  # left by a kill
                scratch.unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.rmdir()


def _refuse(changed: list[str], where: Path, tree: xr.DataTree) -> None:
    if changed:
        advice = format1.advice(changed) * format1.began(tree.attrs) or f" {_WAYS_OUT}"
        raise RatesimError(
            f"'{where}' holds another sweep, which differs in: {', '.join(changed)}.{advice}"
        )


def _as_results(tree: xr.DataTree) -> Results:
    first, diverged = int(tree.attrs["first_point"]), tree.dataset["diverged"].values
    paths = json.loads(tree.attrs["paths"])
    nodes = {path: tree.children[f"node {n}"].to_dataset() for n, path in enumerate(paths)}
    return Results(range(first, first + len(diverged)), diverged, tree.attrs["sweep_form"], nodes)
