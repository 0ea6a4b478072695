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
    """Specialised as a launch would be: on strides of 1, and on multiples of 16."""
    kernel, signature, constants, hints = kernel_of(text), {}, {}, {}
    for number, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=True)):
        signature[name] = value if isinstance(value, str) else "i32"
        if name not in kernel.do_not_specialize and value == 1:
            signature[name], constants[name] = "constexpr", 1
        elif name not in kernel.do_not_specialize and (isinstance(value, str) or value % 16 == 0):
            hints[number,] = [["tt.divisibility", 16]]
    options = {"num_warps": warps, **OPTIONS}
    source = ASTSource(kernel, signature, constants, hints)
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
        "tf32": "tf32" in built.asm["ptx"],
    }


if __name__ == "__main__":
    print(json.dumps([build(*launch) for launch in json.load(sys.stdin)]))
