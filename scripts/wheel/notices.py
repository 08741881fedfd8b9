"""Prints the licences of all that the extension links. The arguments are further files that hold one."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

LICENCE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
DEBIAN_DOCS = Path("/usr/share/doc")


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def crates() -> Iterator[tuple[str, Path | None]]:
    """Each crate of others, with each of its licences' files."""
    flags = "--package=primfuse-python", "--edges=normal,no-proc-macro", "--prefix=none"
    linked = {tuple(line.split()[:2]) for line in output("cargo", "tree", *flags).splitlines()}
    host = output("rustc", "--print=host-tuple").strip()
    for crate in json.loads(output("cargo", "metadata", "--format-version=1", f"--filter-platform={host}"))["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked:
            title = f"{crate['name']} {crate['version']} ({crate['license']}) {crate['repository'] or ''}".strip()
            files = [own for own in Path(crate["manifest_path"]).parent.iterdir() if LICENCE_FILE.match(own.name)]
            yield from ((title, file) for file in sorted(filter(Path.is_file, files)) or [None])


def libraries() -> Iterator[tuple[str, Path | None]]:
    rust = Path(output("rustc", "--print=sysroot").strip(), "share/doc/rust/licenses/MIT.txt")
    known = {
        "Rust's standard library (MIT OR Apache-2.0)": rust,
        "LLVM and MLIR (Apache-2.0 WITH LLVM-exception)": DEBIAN_DOCS / "llvm-22-dev/copyright",
        "zstd (BSD-3-Clause)": DEBIAN_DOCS / "libzstd-dev/copyright",
        "zlib (Zlib)": DEBIAN_DOCS / "zlib1g-dev/copyright",
    }
    yield from ((title, file if file.exists() else None) for title, file in known.items())
    yield from ((Path(name).parent.name, Path(name)) for name in sys.argv[1:])


def main() -> None:
    holders: dict[str, list[str]] = {}
    for title, file in (*libraries(), *crates()):
        text = file.read_text(errors="replace") if file else "Their packages hold no text beside these names."
        holders.setdefault(text.strip(), []).append(title)
    print("primfuse's extension module contains the following software.")
    for text, titles in holders.items():
        print("", "=" * 100, *dict.fromkeys(titles), "", text, sep="\n")


if __name__ == "__main__":
    main()
