"""From the start of a process to its first token, and its peak memory while loading."""

import subprocess
import sys

import gpuffn as gf
from benchmarks.report import Report
from gpuffn.bench.timing import median_seconds
from tests.support import llama_cpp

BARE = "import wgpu; wgpu.gpu.request_adapter_sync().request_device_sync(); print(flush=True)"
PEAK = """
import sys, gpuffn as gf
from gpuffn.bench.models import SHAPES, RandomLlama
model = gf.load(RandomLlama("", SHAPES[sys.argv[1]]) if sys.argv[1] in SHAPES else sys.argv[1], progress=False)
model.device.synchronize()
peak = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(1024 * int(peak[0]), model.device.allocated_bytes)
"""


def first_output(*arguments):
    def run():
        with subprocess.Popen(
            [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            assert process.stdout.read(1)
            process.kill()

    return run


def main():
    report, path = Report("startup"), llama_cpp.smollm2_gguf()
    command = "-m", "gpuffn", "run", path, "What is the capital of France?"
    subprocess.run([sys.executable, *command], check=True, capture_output=True)  # fills the driver's cache
    seconds = median_seconds(
        {"wgpu and a device": first_output("-c", BARE), "first token": first_output(*command)}, least=9
    )
    for name, each in seconds.items():
        report.add(name, each, "s")
    report.add(
        "first token, over wgpu and a device", seconds["first token"] / seconds["wgpu and a device"], "×", at_most=5
    )

    sources = {"SmolLM2 Q4_K_M": path, "SmolLM2 safetensors": llama_cpp.smollm2_folder(), "1B shape": "Llama 3.2 1B"}
    for name, source in sources.items() if sys.platform == "linux" else ():
        peak, weights = map(int, subprocess.check_output([sys.executable, "-c", PEAK, source]).split())
        report.add(f"peak memory loading {name}", peak / 1e6, "MB", at_most=round(1.25 * weights / 1e6 + 300))

    model, scratch = gf.load(path), []
    for length in (600, 1800):
        model.generate([length] * length, max_tokens=1)
        scratch.append(model.device.allocated_bytes - model.engine.runner.cache.nbytes)
    gain = scratch[1] - scratch[0]  # only the block tables may grow
    report.add("memory beside the cache, gained from a prompt three times as long", gain, "bytes", at_most=16_000)


if __name__ == "__main__":
    main()
