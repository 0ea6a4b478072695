"""Print the lower bounds of pyproject.toml as pip constraints."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["dask"], *extras["nwb"], *extras["zarr"]]:
    name, bound = re.sub(r"\[.*\]", "", requirement).split(">=")
    if name != "torch":  # the Makefile names it
        print(f"{name}=={bound}")
