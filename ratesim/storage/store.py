"""A file in which one call keeps its progress, and which only the same call may take up."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import xarray as xr

from ratesim.storage import format1
from ratesim.storage.files import PathLike, as_path, check_writable
from ratesim.storage.fingerprints import fingerprint
from ratesim.storage.netcdf import format_attrs


class Store:
    """`aspects` decide the result. The file holds their fingerprints in the attribute `label`.

    `lags` are the depths of the run's delay rings, for `format1.contradictions`.
    """

    def __init__(
        self, path: PathLike, label: str, aspects: Mapping[str, Any], lags: Collection[int] = ()
    ) -> None:
        self.path, self._label, self._aspects, self._lags = as_path(path), label, aspects, lags
        check_writable(self.path, overwrite=True)
        self.identity = {name: fingerprint(value)[:32] for name, value in aspects.items()}
        self.identity[format1.SUCCESSOR] = "2"
        self._identities = {False: self.identity}

    def changes(self, tree: xr.DataTree) -> list[str]:
        """The aspects in which the call that wrote a file differs from this one."""
        found, own = json.loads(tree.attrs.get(self._label, "{}")), self._identity_for(tree)
        changed = [name for name in own | found if found.get(name) != own.get(name)]
        if format1.began(tree.attrs) and not changed:
            return format1.contradictions(tree, self._aspects, self._lags)
        return changed

    def take_up(self, tree: xr.DataTree) -> None:
        """Go on with a file. What is added to it keeps the format that it was begun in."""
        self.identity = self._identity_for(tree)

    def attrs(self, kind: str) -> dict[str, Any]:
        return format_attrs(kind) | {self._label: json.dumps(self.identity)}

    def _identity_for(self, tree: xr.DataTree) -> dict[str, Any]:
        if (is_old := format1.began(tree.attrs)) not in self._identities:
            self._identities[is_old] = format1.IDENTITIES[self._label](self._aspects)
        return self._identities[is_old]
