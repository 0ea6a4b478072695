"""Build kernels for an H100, which needs no GPU. It reads launches, and prints what each uses."""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ratesim.backends.triton.loop import OPTIONS, kernel_of


def build(text, warps, arguments):
    kernel, signature, hints = kernel_of(text), {}, {}
    for number, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=True)):
        signature[name] = value if isinstance(value, str) else "i32"
        if isinstance(value, str):  # a launch would see that the address is aligned
            hints[number,] = [["tt.divisibility", 16]]
    options = {"num_warps": warps, **OPTIONS}
    source = ASTSource(kernel, signature, {}, hints)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "registers": registers * 32 * warps,
        "spilled": stack,
        "shared": built.metadata.shared,
        "shuffles": built.asm["ptx"].count("shfl."),
        "tf32": "tf32" in built.asm["ptx"],
    }


if __name__ == "__main__":
    print(json.dumps([build(*launch) for launch in json.load(sys.stdin)]))
