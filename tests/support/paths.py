"""Where the tests find the project's files."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Files that released servers wrote, which every later one must read. Add to them; never edit one.
STORED_FORMATS = ROOT / "tests/e2e/stored_formats"
