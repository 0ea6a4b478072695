"""A study's output folder: figures, recordings, ``claims.json`` and a one-file HTML report."""

import base64
import json
import os
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from ratesim import RatesimError
from ratesim.analyses.studies.claims import Claim, claims_as_json, format_value, tally
from ratesim.storage import atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MANIFEST = ".ratesim-files.json"


class Report:
    """Collects a study's results, in reading order, and writes them to a folder.

    The folder keeps a list of the files that the study made. A later run of the same study
    replaces those and no others: a name that is taken by any other file is an error.

    Parameters
    ----------
    out
        The folder. It is created if need be.
    study
        The study's name on the command line.
    title, summary
        The heading of the report and its first paragraph. Like all text here, they are not HTML.
    """

    def __init__(
        self, out: str | os.PathLike[str], study: str, title: str, summary: str = ""
    ) -> None:
        self.folder = Path(out).expanduser()
        self.study, self.title, self.summary = study, title, summary
        self._blocks: list[dict[str, Any]] = []
        if self.folder.exists() and not self.folder.is_dir():
            raise RatesimError(f"'{self.folder}' is a file. The output needs a folder.")
        self._own = self._read_manifest()
        # Find out now, not after the computation, whether the results can be written.
        self.path("report.html")
        self.path("claims.json")

    def _read_manifest(self) -> set[str]:
        manifest = self.folder / MANIFEST
        if not manifest.exists():
            return set()
        try:
            content = json.loads(manifest.read_text(encoding="utf-8"))
            study, names = content["study"], set(content["files"])
        except (ValueError, KeyError, TypeError) as error:
            raise RatesimError(f"'{manifest}' is damaged. Choose another folder.") from error
        # A run that failed before it wrote anything does not keep the folder for itself.
        names = {name for name in names if (self.folder / name).exists()}
        if names and study != self.study:
            raise RatesimError(
                f"'{self.folder}' holds results of the study '{study}'. Choose another folder."
            )
        return names

    def path(self, name: str, formerly: str = "") -> Path:
        """Reserve the file `name`, such as ``"checkpoints/net.nc"``, and return its path.

        If an earlier version left that file under the name `formerly`, it keeps that name.
        """
        name = formerly if formerly in self._own else name
        target = self.folder / name
        if name not in self._own and os.path.lexists(target):
            raise RatesimError(
                f"'{target}' was not written by this study, and would be overwritten. "
                "Move it, or choose another output folder."
            )
        self._own.add(name)
        listing = json.dumps({"study": self.study, "files": sorted(self._own)}, indent=1)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic(self.folder / MANIFEST) as draft:
                draft.write_text(listing, encoding="utf-8")
        except OSError as error:
            raise RatesimError(f"Cannot write '{target}': {error.strerror}.") from error
        return target

    def section(self, title: str, text: str = "") -> None:
        """Start a section, with an optional first paragraph."""
        self._blocks.append({"kind": "heading", "text": title})
        if text:
            self.paragraph(text)

    def paragraph(self, text: str) -> None:
        """Add a paragraph."""
        self._blocks.append({"kind": "paragraph", "text": text})

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Add a table. Numbers are shown with four significant digits."""
        self._blocks.append({"kind": "table", "header": header, "rows": list(rows)})

    def figure(self, name: str, figure: "Figure", caption: str, dpi: int = 110) -> Path:
        """Write ``figures/<name>.png``, and embed it in the report."""
        target = self.path(f"figures/{name}.png")
        with atomic(target) as draft:
            figure.savefig(draft, format="png", dpi=dpi, bbox_inches="tight")
        image = base64.b64encode(target.read_bytes()).decode("ascii")
        self._blocks.append({"kind": "figure", "name": name, "image": image, "text": caption})
        return target

    def recording(self, name: str, data: Any) -> Path:
        """Write an xarray tree, dataset or array to ``recordings/<name>.nc``."""
        target = self.path(f"recordings/{name}.nc")
        with atomic(target) as draft:
            data.to_netcdf(draft)
        return target

    def finish(self, claims: Sequence[Claim]) -> Path:
        """Write ``claims.json`` and ``report.html``, and return the latter's path."""
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
        )
        environment.filters["value"] = format_value
        template = (files(__package__) / "report.html").read_text(encoding="utf-8")
        page = environment.from_string(template).render(
            title=self.title,
            summary=self.summary,
            claims=claims,
            tally=tally(claims),
            blocks=self._blocks,
            version=version("ratesim"),
        )
        for name, text in (("claims.json", claims_as_json(claims)), ("report.html", page)):
            with atomic(self.path(name)) as draft:
                draft.write_text(text, encoding="utf-8")
        return self.folder / "report.html"
