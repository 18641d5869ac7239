"""Writes a command's help: a short page for `--help`, and every flag for `--help=all`."""

import argparse
import shutil
import textwrap
from collections.abc import Collection
from typing import NamedTuple

from hpu_mm.config import EngineConfig
from hpu_mm.utils.validation import options_of

# The short page stays within 70 lines at the lower width, so a narrower terminal gets that width too.
_MIN_WIDTH, _MAX_WIDTH = 80, 120
_TEXT_COLUMN = 25


class Listing(NamedTuple):
    """A listing says how one command's help treats the settings. `--help=all` describes all the others."""

    usual: Collection[str] = ()  # `--help` describes these beside the command's own options.
    # These do nothing for the command. It takes them only so that one config file can serve every command.
    unused: Collection[str] = ()
    refused: Collection[str] = ()  # The command ends with an error if one of these asks for anything.

    @property
    def idle(self) -> set[str]:
        """Returns the settings that the command ignores or refuses, which nothing describes or suggests."""
        return {*self.unused, *self.refused}


_MODEL = ("device", "max_model_len", "quantization", "tensor_parallel_size")
_LIMITS = (*_MODEL, "max_num_seqs", "limit_mm_per_prompt")
_MEMORY = (*_LIMITS, "max_num_batched_tokens", "gpu_memory_utilization", "kv_cache_dtype", "bucket_plan")
_SERVER = ("host", "port", "api_key", "served_model_name", "lora_modules")

_URLS = ("allowed_local_media_path", "allow_private_media_hosts", "allowed_media_domains", "media_timeout")
_SCHEMAS = ("max_schema_bytes", "max_schema_depth")
_ANSWERS = (*_SCHEMAS, "generation_config", "override_generation_config", "reasoning_parser", "max_logprobs")
_REQUESTS = (*_URLS, *_ANSWERS, "max_media_bytes", "truncation", "scheduling_policy", "record_trace", "seed")
_DEVICE = ("device", "dtype", "tensor_parallel_size", "enforce_eager", "disabled_kernels")
_STACK = ("distributed_executor_backend", "fast_softmax", "compiler_inference_mode", "recipe_cache")
_SEVERAL_ENGINES = ("data_parallel_size",)

LISTINGS = {
    "generate": Listing((*_MODEL, "limit_mm_per_prompt", "data_parallel_size"), ("profile_dir",)),
    "embed": Listing(
        (*_MODEL, "data_parallel_size", "runner", "mm_processor_kwargs"),
        (*_ANSWERS, "speculative_config", "decode_attention", "truncation", "seed", "profile_dir"),
    ),
    "serve": Listing(
        (*_SERVER, *_LIMITS, "data_parallel_size", "truncation", "enable_lora", "recipe_cache"), ("json",)
    ),
    "run-batch": Listing(
        (*_LIMITS, "data_parallel_size", "enable_lora", "allowed_local_media_path", "recipe_cache"),
        ("profile_dir",),
    ),
    # The planner copies every setting into the `serve` command that it prints.
    "plan": Listing([name for name in _MEMORY if name != "device"]),
    "profile": Listing(_MEMORY, (*_REQUESTS, "profile_dir"), _SEVERAL_ENGINES),
    "warmup": Listing((*_MEMORY, "recipe_cache"), (*_REQUESTS, "profile_dir")),
    "qa": Listing((*_MODEL, "dtype", "kv_cache_dtype", "recipe_cache"), ("profile_dir",), _SEVERAL_ENGINES),
    "compare": Listing(),
    "bench": Listing(_LIMITS, (*_URLS, *_SCHEMAS, "profile_dir"), _SEVERAL_ENGINES),
    "doctor": Listing(
        _DEVICE,
        options_of(EngineConfig).keys() - {*_DEVICE, *_STACK, "worker_timeout", *_SEVERAL_ENGINES},
        _SEVERAL_ENGINES,
    ),
}


class Formatter(argparse.HelpFormatter):
    """This formatter writes each flag's value once, and never breaks a line inside a flag."""

    def __init__(self, prog: str) -> None:
        width = min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH)
        super().__init__(prog, max_help_position=_TEXT_COLUMN + (width - _MIN_WIDTH) // 4, width=width)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings:
            return super()._format_action_invocation(action)
        value = self._format_args(action, action.dest.upper()) if action.nargs != 0 else ""
        return f"{', '.join(action.option_strings)} {value}".rstrip()

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(indent + line for line in self._split_lines(text, width))


def short_help(parser: argparse.ArgumentParser, listing: Listing) -> str:
    """Describes the command's own options and its usual settings, and names the server's other settings."""
    page = _page_of(parser)
    settings: list[argparse.Action] = []
    for title, actions in _groups(parser, listing).items():
        usual = [action for action in actions if action.dest in listing.usual]
        if title == "options":
            _add_section(page, title, [x for x in actions if x.dest not in ("help", "model_flag")])
        elif title == "server":
            others = [action.option_strings[0] for action in actions if action not in usual]
            _add_section(page, title, usual, "Also ", others)
        else:
            settings += usual
    _add_section(page, "usual settings", settings)
    page.add_text("--help=all lists every flag, and --help=WORD those that mention WORD.")
    return page.format_help()


def full_help(parser: argparse.ArgumentParser, listing: Listing) -> str:
    """Describes every flag that the command uses, and only names the others."""
    page = _page_of(parser)
    for title, actions in _groups(parser, listing).items():
        _add_section(page, title, actions)
    for title, names in (
        ("accepted, but without effect on this command", listing.unused),
        ("refused by this command", listing.refused),
    ):
        flags = [flag for action in parser._actions if action.dest in names for flag in action.option_strings]
        _add_section(page, title, [], "", flags)
    page.add_text("docs/from-vllm.md says what becomes of each option that only vLLM has.")
    return page.format_help()


def help_about(parser: argparse.ArgumentParser, listing: Listing, word: str) -> str:
    """Describes the flags that have `word` in their name or their text. It returns "" if there is none."""

    def plain(text: str) -> str:
        return text.lower().replace("_", "-")

    page = Formatter(parser.prog)
    for title, actions in _groups(parser, listing).items():
        found = [x for x in actions if plain(word) in plain(" ".join([*x.option_strings, x.help or ""]))]
        _add_section(page, title, found)
    return page.format_help().lstrip("\n")


def _groups(parser: argparse.ArgumentParser, listing: Listing) -> dict[str, list[argparse.Action]]:
    """Returns the arguments that the command uses, by their group's title. Positional ones are options."""
    groups: dict[str, list[argparse.Action]] = {}
    for group in parser._action_groups:
        title = "options" if group in (parser._positionals, parser._optionals) else str(group.title)
        used = (x for x in group._group_actions if x.dest not in listing.idle)
        groups.setdefault(title, []).extend(x for x in used if x.help != argparse.SUPPRESS)
    return groups


def _page_of(parser: argparse.ArgumentParser) -> Formatter:
    """Starts a page with the command's purpose, and a usage line that has only the required arguments."""
    words = [parser.prog]
    for action in parser._actions:
        if action.required or not action.option_strings:
            is_optional = action.nargs == "?" and action.dest != "model"  # `--model` may stand for MODEL.
            form = "[{}]" if is_optional else "{}..." if action.nargs == "+" else "{}"
            words += [*action.option_strings[:1], form.format(action.metavar)]
    page = Formatter(parser.prog)
    page.add_usage(" ".join([*words, "[OPTIONS]"]), [], [])
    page.add_text(parser.description)
    return page


def _add_section(
    page: Formatter,
    title: str,
    described: list[argparse.Action],
    lead: str = "",
    named: Collection[str] = (),
) -> None:
    """Adds a section that describes some flags, and after the words `lead` only names others."""
    page.start_section(title)
    page.add_arguments(described)
    if named:
        page.add_text(lead + ", ".join(named))
    page.end_section()
