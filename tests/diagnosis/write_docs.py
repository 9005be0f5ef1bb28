"""Write docs/diagnoses.md from the catalogue."""

from pathlib import Path

from gpuguard._diagnosis.pages import catalogue_page

PAGE = Path(__file__).resolve().parents[2] / "docs" / "diagnoses.md"

if __name__ == "__main__":
    PAGE.write_text(catalogue_page(), encoding="utf-8", newline="\n")
