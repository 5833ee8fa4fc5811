"""Write the table in docs/templates.md: what metaprobe makes of each chat template that trl ships."""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
from tests.chat_templates import NAMES, table  # noqa: E402

argparse.ArgumentParser(description=__doc__).parse_args()
page = ROOT / "docs/templates.md"
text = re.sub(r"^\| templates \|.*(\n\|.*)*", lambda _: table(), page.read_text(encoding="utf-8"), flags=re.MULTILINE)
page.write_text(text, encoding="utf-8")
print(f"Wrote {len(NAMES)} templates to {page}.")
