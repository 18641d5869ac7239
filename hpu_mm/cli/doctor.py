"""Report installed versions and their conflicts, and test the engine's assumptions about Intel's stack."""

import argparse

from hpu_mm.cli.options import engine_settings
from hpu_mm.cli.tables import print_json, print_table
from hpu_mm.config import EngineConfig
from hpu_mm.config.flags import with_flag_names
from hpu_mm.errors import ConfigError
from hpu_mm.qa.doctor import examine

TAKES_MODEL = False


def run(arguments: argparse.Namespace) -> int:
    config = EngineConfig.from_arguments(model="none", **engine_settings(arguments))
    if config.data_parallel_size > 1:
        raise ConfigError("doctor tries the cards of one engine; leave out data_parallel_size")
    facts, checks = examine(config)
    rows = [(check.name, check.status, with_flag_names(check.detail)) for check in checks]
    if arguments.json:
        print_json(
            {
                "facts": facts,
                "checks": [dict(zip(("name", "status", "detail"), row, strict=True)) for row in rows],
            }
        )
    else:
        print_table(("Fact", "Value"), ((name, value) for name, value in facts.items()), [])
        print()
        print_table(("Check", "Result", "Detail"), rows, [])
    return int(any(check.status == "failed" for check in checks))
