"""A bedwatch command's time, and its processes' peak memory."""

import re
import sys
import time
from pathlib import Path

import psutil


def measure_command(*arguments):
    start, peaks = time.perf_counter(), {"driver": 0, "Python worker": 0, "Ray worker": 0, "Java": 0}
    driver = psutil.Popen([Path(sys.executable).with_name("bedwatch"), *arguments])
    while driver.poll() is None:
        try:
            for process in (driver, *driver.children(recursive=True)):
                name = process.name()
                role = "Java" if name == "java" else "Ray worker" if name.startswith("ray::") else "Python worker"
                role = "driver" if process is driver else role
                matches = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peaks[role] = max([peaks[role], *map(int, matches)])
        except psutil.Error, OSError:
            pass
        time.sleep(0.5)
    if driver.returncode:
        sys.exit(driver.returncode)
    largest = ", ".join(f"{role} {peak / 2**20:.2f} GiB" for role, peak in peaks.items() if peak)
    return f"{time.perf_counter() - start:.0f} s; the largest processes: {largest}"
