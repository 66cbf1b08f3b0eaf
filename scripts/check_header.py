#!/usr/bin/env python3
"""check_header.py RELEASED.h CURRENT.h: fails if a released declaration is gone or has changed.

Comments and spacing may differ, and an enum may gain values at its end.
"""

import re
import sys
from pathlib import Path


def code_of(path: str) -> str:
    text = re.sub(
        r"/\*.*?\*/|^#[^\n]*|^extern \"C\" \{|^\}$", " ", Path(path).read_text(), flags=re.S | re.M
    )
    return " ".join(re.findall(r"\w+|\S", text))


def main() -> int:
    released, current = map(code_of, sys.argv[1:])
    declarations = re.findall(r"[^;{ ][^;{]*(?:\{[^}]*\}[^;]*)?;", released)
    kept = [each.split(" }")[0] if "enum" in each.split() else each for each in declarations]
    missing = [each for each in kept if f"{each} " not in f"{current} "]
    for each in missing:
        print("changed or gone:", each)
    print(f"{len(kept) - len(missing)} of {len(kept)} released declarations are unchanged")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
