"""The interpreter accepts Python that the compiler does not, and knows nothing of a GPU's limits."""

import json
import os
import subprocess
import sys
from pathlib import Path

from gpu_support import KERNEL_MARKS

pytestmark = KERNEL_MARKS

CONSUMER_AMPERE_SHARED_BYTES = 99 * 1024
KERNELS = {
    f"{name}_kernel"
    for name in ("project", "outer", "squares", "adamw", "statistics", "moments", "totals", "adafactor")
}


def test_the_training_kernels_compile_for_ampere_and_hopper(tmp_path):
    """PAGEMOE_TEST_ALL_KERNELS=1 compiles each dtype and format too, which takes minutes."""
    extent = "all" if os.environ.get("PAGEMOE_TEST_ALL_KERNELS") else "some"
    capabilities = ("86", "89", "90") if extent == "all" else ("86", "90")
    command = [sys.executable, Path(__file__).with_name("compile_child.py"), extent, *capabilities]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = [json.loads(line) for line in done.stdout.splitlines()]
    for capability, tensor_cores in ((86, "mma.sync"), (90, "wgmma")):
        own = [binary for binary in binaries if binary["capability"] == capability]
        assert {binary["name"] for binary in own} == KERNELS
        for name in ("project_kernel", "outer_kernel"):
            assert {tensor_cores, "cp.async"} <= set(next(binary for binary in own if binary["name"] == name)["uses"])
    for binary in binaries:
        assert binary["magic"] == "ELF" and "atom." not in binary["uses"]
        assert binary["shared"] <= CONSUMER_AMPERE_SHARED_BYTES, binary
