"""Translates vLLM's command-line syntax: underscores, short flags, dotted keys and `--config` files."""

import argparse
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

from hpu_mm.config import flag_name
from hpu_mm.config.flags import merged, with_flag_names
from hpu_mm.config.vllm_options import advice_for_unknown, vllm_options, with_renamed
from hpu_mm.errors import ConfigError
from hpu_mm.utils import files
from hpu_mm.utils.settings_files import Value

Actions = Mapping[str, argparse.Action]  # This type maps each flag to its argparse action.

_SIMILAR = 0.75  # A flag is suggested from this similarity on, which two swapped letters of --port keep.
_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-asc": "--api-server-count",
}


def split_arguments(
    words: Iterable[str], actions: Actions, idle: Collection[str]
) -> tuple[list[str], dict[str, Any]]:
    """Splits a command line into the words for argparse and the options that only vLLM has.

    The second result maps each such option's name to its parsed value. `idle` has the settings that the
    command ignores or refuses.
    """
    remaining = deque(_with_config_file(list(_normalized(words)), actions, idle))
    for_argparse: list[str] = []
    vllm_only: dict[str, Any] = {}
    while remaining:
        word = remaining.popleft()
        flag, sign, text = word.partition("=")
        name, *path = flag.removeprefix("--").split(".")
        setting = name.replace("-", "_")
        option = vllm_options().get(setting)
        if word == "--":
            for_argparse += [word, *remaining]
            break
        if not flag.startswith("--") or flag in actions:
            for_argparse.append(word)
        elif path and (option or f"--{name}" in actions):
            value = _parsed(text if sign else _value_of(flag, remaining))
            nested = reduce(lambda inner, key: {key: inner}, reversed(path), value)
            if f"--{name}" in actions:
                for_argparse.append(f"--{name}={json.dumps(nested)}")
            else:
                vllm_only[setting] = merged(vllm_only.get(setting), nested)
        elif option and option.is_switch and not sign:
            vllm_only[setting] = True
        elif option:
            vllm_only[setting] = _parsed(text if sign else _value_of(flag, remaining))
            while remaining and name.endswith("-sizes") and remaining[0].isdecimal():
                remaining.popleft()
        elif setting.startswith("no_") and setting[3:] in vllm_options():
            vllm_only[setting[3:]] = False
        else:
            for_argparse.append(word)
    return for_argparse, vllm_only


def suggestion(flag: str, actions: Actions, idle: Collection[str]) -> str:
    """Returns advice in brackets for an unknown flag, such as " (did you mean --flag?)", or an empty string.

    The advice names only flags that work, so it names none of the settings in `idle`.
    """

    def name_of(flag: str) -> str:
        return flag.lstrip("-").partition(".")[0].replace("-", "_")

    working = [name_of(x) for x, action in actions.items() if x.startswith("--") and action.dest not in idle]
    advice = advice_for_unknown(name_of(flag), [*with_renamed(working), *idle], _SIMILAR, flag_name) or ""
    advice = with_flag_names(advice)
    if set(re.findall(r"--[\w-]+", advice)) - set(map(flag_name, with_renamed(working))):
        advice = "this command has no use for that setting"
    return advice and f" ({advice})"


def _normalized(words: Iterable[str]) -> Iterator[str]:
    """Yields the words with short flags expanded, and with underscores in flag names turned into hyphens."""
    for word in words:
        if level := re.fullmatch(r"-O=?(\d)", word):
            yield f"--optimization-level={level[1]}"
        elif flag := re.match(r"(--[\w-]+|-[a-z]+)(?=$|[.=])", word):
            yield _SHORT_FLAGS.get(flag[0], flag[0].replace("_", "-")) + word[flag.end() :]
        else:
            yield word


def _value_of(flag: str, remaining: deque[str]) -> str:
    """Pops the next word as the flag's value, and raises if there is none."""
    if not remaining or remaining[0].startswith("--"):
        raise ConfigError(f"{flag} needs a value")
    return remaining.popleft()


def _parsed(text: str) -> Any:
    """Parses a value as JSON, accepting None, True and False in any case, or else returns the text itself."""
    try:
        return json.loads({"none": "null", "true": "true", "false": "false"}.get(text.lower(), text))
    except (ValueError, RecursionError):
        return text


def _with_config_file(words: list[str], actions: Actions, idle: Collection[str]) -> list[str]:
    """Expands `--config FILE` into flags, leaving out those that the command line also gives."""
    place = next((i for i, word in enumerate(words) if word.partition("=")[0] == "--config"), None)
    if place is None:
        return words
    after = deque(words[place + 1 :])
    path = words[place].partition("=")[2] or _value_of("--config", after)
    words = [*words[:place], *after]
    if any(word.partition("=")[0] == "--config" for word in words):
        raise ConfigError("--config is given twice; keep one")
    given = {word.partition("=")[0] for word in words}
    document = Value.parse(files.read_text(path, "--config"), f"--config {path}")
    entries = {
        k: v for k, v in document.entries("the file", keep_null=True).items() if "." in k or not v.is_null
    }
    # Actions are compared too, because a flag may have two names.
    given_actions = [actions[flag] for flag in given & actions.keys()]
    from_file = [
        word
        for name, value in entries.items()
        if flag_name(name) not in given and actions.get(flag_name(name)) not in given_actions
        for word in _words_of(name, value, actions, idle)
    ]
    return [f"--config={path}", *from_file, *words]


def _words_of(name: str, value: Value, actions: Actions, idle: Collection[str]) -> list[str]:
    """Converts one entry of a config file to command-line words, and raises if the key is unknown."""
    setting, dot, path = name.partition(".")
    flag = flag_name(setting) + dot + path
    action = actions.get(flag_name(setting))
    option = vllm_options().get(setting) or vllm_options().get(setting.removeprefix("no_"))
    if not (action or option) or name == "config":
        raise value.error(f"{flag} is no option{suggestion(flag, actions, idle)}; remove it")
    if action.nargs == 0 if action else option and option.is_switch:
        opposite = f"--no-{flag[2:]}"
        return [flag] if value.flag(name) else [opposite] * (opposite in actions or not action)
    if dot:  # A dotted flag's value is read as JSON, so a string needs its quotes.
        return [f"{flag}={json.dumps(value.nested(setting))}"]
    if isinstance(action, argparse._AppendAction) and value.is_list:
        return [f"{flag}={item.as_argument(name)}" for item in value.items(name)]
    return [f"{flag}={value.as_argument(name)}"]
