"""Run gallery pages, and save the figure of each as the picture that it shows.

python docs/gallery/draw.py docs/gallery/ring.md
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

for page in map(Path, sys.argv[1:]):
    text, namespace = page.read_text("utf-8"), {}
    for block in re.findall(r"^```python[^\n]*\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(block, namespace)
    for link in re.findall(r"!\[.*\]\((.*)\)", text):
        plt.savefig(page.parent / link, dpi=100, pil_kwargs={"optimize": True})
    plt.close("all")
