"""Run gallery pages, and save the figure of each as the picture that it shows.

python docs/gallery/draw.py docs/gallery/ring.md
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

for page in map(Path, sys.argv[1:]):
    text, namespace = page.read_text(), {}
    for block in re.findall(r"^```python[^\n]*\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(block, namespace)
    for link in re.findall(r"!\[.*\]\((.*)\)", text):
        picture = page.parent / link
        plt.savefig(picture, dpi=100)
        Image.open(picture).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(picture)
    plt.close("all")
