"""A sweep on disk: a folder of finished parts, which one file replaces when all are there.

Only the calling process reads and writes these, so workers need no shared file system.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xarray as xr

from ratesim.errors import RatesimError
from ratesim.files import PathLike, as_path, check_writable, format_attrs, reading, write_tree
from ratesim.sweeping.identity import identify
from ratesim.sweeping.table import POINT, Results

_PART_NAME = re.compile(r"([0-9a-f]{16})-(\d+)-(\d+)\.nc")
_WAYS_OUT = "Choose another path for to=, or pass overwrite=True to replace it."


class Store:
    def __init__(
        self, path: PathLike, identity: Mapping[str, str], kind: str, overwrite: bool
    ) -> None:
        self.path, self._identity, self._kind = as_path(path), dict(identity), kind
        self._folder = self.path.with_name(f"{self.path.name}.parts")
        self._key, self._overwrite = identify(self._identity)[:16], overwrite
        check_writable(self.path, overwrite=True)
        if self._folder.exists() and not self._folder.is_dir():
            raise RatesimError(f"'{self._folder}' is in the way of the sweep's folder of parts.")

    def finished(self) -> tuple[str, xr.DataTree] | None:
        """The form and the result, if this same sweep has run to its end before."""
        if self._overwrite or not self.path.exists():
            return None
        try:
            with reading(self.path, self._kind) as tree:
                found = json.loads(tree.attrs.get("sweep", "{}"))
        except RatesimError as error:
            raise RatesimError(f"{error} {_WAYS_OUT}") from error
        self._check_same(found, self.path)
        added = ["sweep", "sweep_form", *(format_attrs("sweep") if self._kind == "sweep" else ())]
        attrs = {name: tree.attrs.pop(name) for name in added}
        tree.attrs |= json.loads(tree.attrs.pop("sweep_shadowed", "{}"))
        self._remove_parts()
        return attrs["sweep_form"], tree

    def parts(self) -> Iterator[Results]:
        """The parts that an earlier call finished. One that was damaged since is done again."""
        for file, key in self._part_files():
            if self._overwrite:
                file.unlink()
            elif key != self._key:
                with reading(file, "sweep part") as tree:
                    self._check_same(json.loads(tree.attrs["sweep"]), self._folder)
        for file, key in self._part_files():
            if key == self._key:
                with suppress(RatesimError):
                    yield _read_part(file)

    def keep(self, results: Results) -> None:
        points = results.points
        attrs = self._attrs("sweep part", results.form) | {"first_point": points.start}
        nodes = {"/": xr.Dataset({"diverged": (POINT, results.diverged)}, attrs=attrs)}
        # Side by side, since a tree would have the children inherit their parents' coordinates.
        nodes["/"].attrs["paths"] = json.dumps(list(results.nodes))
        nodes |= {f"node {n}": node for n, node in enumerate(results.nodes.values())}
        try:
            self._folder.mkdir(exist_ok=True)
        except OSError as error:
            raise RatesimError(f"Could not make '{self._folder}': {error}.") from error
        file = self._folder / f"{self._key}-{points.start}-{points.stop}.nc"
        _write(xr.DataTree.from_dict(nodes), file, overwrite=True)

    def finish(self, form: str, result: xr.DataTree) -> None:
        stored, attrs = result.copy(), self._attrs(self._kind, form)
        shadowed = {name: result.attrs[name] for name in attrs if name in result.attrs}
        stored.attrs = result.attrs | attrs | {"sweep_shadowed": json.dumps(shadowed, default=int)}
        _write(stored, self.path, self._overwrite)
        self._remove_parts()

    def _attrs(self, kind: str, form: str) -> dict[str, Any]:
        return format_attrs(kind) | {"sweep": json.dumps(self._identity), "sweep_form": form}

    def _part_files(self) -> list[tuple[Path, str]]:
        matches = {file: _PART_NAME.fullmatch(file.name) for file in self._folder.glob("*.nc")}
        return [(file, match[1]) for file, match in sorted(matches.items()) if match]

    def _remove_parts(self) -> None:
        for file, key in self._part_files():
            if key == self._key:
                file.unlink(missing_ok=True)
        if not self._part_files():
            for scratch in self._folder.glob(f".{'[0-9a-f]' * 32}.tmp"):  # left by a kill
                scratch.unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.rmdir()

    def _check_same(self, found: Mapping[str, str], where: Path) -> None:
        if not found:
            raise RatesimError(f"'{where}' already exists, and is not a sweep. {_WAYS_OUT}")
        if changed := [
            name for name, digest in self._identity.items() if found.get(name) != digest
        ]:
            raise RatesimError(
                f"'{where}' holds another sweep, which differs in: {', '.join(changed)}. "
                + _WAYS_OUT
            )


def _write(tree: xr.DataTree, path: Path, overwrite: bool) -> None:
    try:
        write_tree(tree, path, overwrite)
    except (TypeError, ValueError) as error:
        raise RatesimError(
            f"The result cannot be stored as netCDF, which holds real numbers and text: {error}"
        ) from error


def _read_part(file: Path) -> Results:
    with reading(file, "sweep part") as tree:
        first, diverged = int(tree.attrs["first_point"]), tree.dataset["diverged"].values
        paths = json.loads(tree.attrs["paths"])
        nodes = {path: tree.children[f"node {n}"].to_dataset() for n, path in enumerate(paths)}
        return Results(
            range(first, first + len(diverged)), diverged, tree.attrs["sweep_form"], nodes
        )
