"""Generates the tables of docs/from-vllm.md from vllm_options.yaml and the dataclasses of settings."""

from itertools import groupby
from pathlib import Path

from hpu_mm.config import EngineConfig
from hpu_mm.config.vllm_options import vllm_options
from hpu_mm.server.settings import ListenSettings, ServerSettings
from hpu_mm.utils.logs import LogSettings
from hpu_mm.utils.validation import options_of

PAGE = Path(__file__).parents[2] / "docs" / "from-vllm.md"
MARK = "<!-- The rest is written by `python -m tests.support.option_tables`. -->\n"


def listed(names):
    return " ".join(f"`{name}`" for name in names)


def rows(fate):
    options = [(name, option) for name, option in vllm_options().items() if option.fate == fate]
    for note, group in groupby(options, lambda pair: pair[1].note):
        yield f"| {note[0].upper()}{note[1:]} | {listed(name for name, _ in group)} |\n"


def with_tables(page):
    ours = [
        name
        for kind in (EngineConfig, ServerSettings, ListenSettings, LogSettings)
        for name in options_of(kind)
    ]
    renamed = [f"`{name}` sets `{x.note}`" for name, x in vllm_options().items() if x.fate == "renamed"]
    return "".join(
        [
            page.partition(MARK)[0] + MARK,
            f"\n### Honoured\n\n{listed(sorted(ours))}\n\n{', '.join(renamed)}.\n",
            "\n### Accepted with a notice\n\n| Why the option has no effect | Options |\n|---|---|\n",
            *rows("accepted"),
            "\n### Refused\n\n| What to do instead | Options |\n|---|---|\n",
            *rows("refused"),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
