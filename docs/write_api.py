"""Write docs/api.md from the signatures and docstrings of the public names."""

import inspect
import re
from pathlib import Path

import ratesim as rs
from ratesim.training.module import NetworkModule

INTRODUCTION = """# API reference

Every public name, with its arguments and what it does. `help(name)` describes each argument, and
the [manual](../README.md#manual) shows them in use. `python docs/write_api.py` writes this page.

The units `ms`, `second`, `Hz` and `mV` are in `ratesim` too.
"""
METHODS = {
    rs: {
        rs.Network: "run simulator settle lesion with_state copy effect action to_torch "
        "vector_field summary latex diagram source save",
        rs.Population: "get set",
        rs.Synapses: "T correlate",
        rs.Simulator: "step t recording",
        rs.RecordedCell: "effect value inputs",
        NetworkModule: "forward project to_network",
    },
    rs.models.sdpc: {rs.models.sdpc.Layer: "random"},
}


def short_quantity(match):
    return f"{match[1]} * { {'millisecond': 'ms', 'hertz': 'Hz'}.get(match[2], match[2]) }"


def entry(name, item):
    arguments = ""
    if callable(item) and not (inspect.isclass(item) and issubclass(item, Exception)):
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(item).parameters.values()
            if parameter.name not in ("self", "unsupported")
        ]
        arguments = re.sub(
            r"<function (?:\S+\.)?(\w+)[^>]*>", r"\1", str(inspect.Signature(parameters))
        )
        arguments = re.sub(r"<Quantity\((.+?), '(\w+)'\)>", short_quantity, arguments)
        arguments = re.sub(r"url='.+?'", "url=...", arguments)
    summary = " ".join(inspect.getdoc(item).partition("\n\n")[0].split()).replace("``", "`")
    return f"- **`{name}`**{f'`{arguments}`' if arguments else ''}\\\n  {summary}"


def reference():
    sections = [INTRODUCTION]
    for module in (rs, rs.connect, rs.storage, rs.models, rs.models.sdpc, rs.analyses, rs.data):
        items = {name: getattr(module, name) for name in module.__all__}
        entries = [
            entry(name, item)
            for name, item in items.items()
            if inspect.isclass(item) or inspect.isfunction(item)
        ]
        sections.append(f"## `{module.__name__}`\n\n" + "\n".join(entries) + "\n")
        for owner, names in METHODS.get(module, {}).items():
            entries = [entry(name, getattr(owner, name)) for name in names.split()]
            sections.append(f"### `{owner.__name__}`\n\n" + "\n".join(entries) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
