"""What `import latentmc` adds to the SciPy modules that it needs."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.harness import print_table

SCRIPT = """
import time
began = time.perf_counter()
import scipy.sparse, scipy.special
middle = time.perf_counter()
import latentmc
print(middle - began, time.perf_counter() - middle)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as bytecode:  # an installed package has its own
        settings = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        command = [sys.executable, "-c", SCRIPT]
        runs = [subprocess.check_output(command, env=settings).split() for _ in range(16)]
    medians = np.median(np.array(runs[1:], dtype=float), axis=0)
    print_table("Import, seconds", ["SciPy", "`latentmc` adds"], [[f"{t:.2f}" for t in medians]])
