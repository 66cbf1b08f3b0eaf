#!/usr/bin/env python3
"""Runs clang-tidy on each source file that has changed since it last passed on this machine.

A file has changed if it, a header of ours that it includes, its flags, the checks or clang-tidy
have. scripts/lint calls this.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tileq" / "tidy"
TIDY = "clang-tidy-22"


def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


@functools.cache
def includes(path: Path) -> list[Path]:
    names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.M)
    places = (folder / name for name in names for folder in (ROOT, ROOT / "api/include"))
    return [place for place in places if place.is_file()]


def fingerprint(source: Path, settings: str) -> str:
    files = [
        source,
        *(each / ".clang-tidy" for each in source.parents if each.is_relative_to(ROOT)),
    ]
    files = [path for path in files if path.is_file()]
    for path in files:
        files.extend(header for header in includes(path) if header not in files)
    # Without the checkout's path, so that a second clone gains too.
    digest = hashlib.sha256(settings.replace(str(ROOT), "").encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of compile_commands.json")
    parser.add_argument("--all", action="store_true", help="check unchanged files too")
    arguments = parser.parse_args()

    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    version = output_of(TIDY, "--version")
    stamps = {
        entry["file"]: PASSED / fingerprint(Path(entry["file"]), version + entry["command"])
        for entry in entries
        if entry["file"].endswith(".cpp")
    }
    changed = [source for source, stamp in stamps.items() if arguments.all or not stamp.exists()]
    print(f"clang-tidy: {len(changed)} of {len(stamps)} files", flush=True)
    headers = f"--extra-arg=-idirafter{output_of('clang++', '-print-resource-dir')}/include"
    PASSED.mkdir(parents=True, exist_ok=True)

    def passes(source: str) -> bool:
        command = [TIDY, "--quiet", headers, "-p", str(arguments.build), source]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0:
            stamps[source].touch()
        else:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(passes, changed))) else 1


if __name__ == "__main__":
    sys.exit(main())
