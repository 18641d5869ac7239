"""These functions restyle a settings file as people type one, and encode it as their editors save one."""

import re

SAVED_AS = {
    "plain": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "ansi": lambda text: text.encode("windows-1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"{text}\n\n \n".encode(),
    "fenced": lambda text: f"```text\n{text.rstrip()}\n```\n".encode(),
}
_TABS = {"tabs": lambda text: re.sub(r"(?m)^(  )+", lambda spaces: "\t" * (len(spaces[0]) // 2), text)}
_CURLY = {"curly quotes": lambda text: re.sub(r'"([^"\n]*)"', r"“\1”", text)}
_NO_BREAK = {"no-break spaces": lambda text: re.sub(r'(?m)^(\s*"?[\w-]+"?:) ', "\\1\xa0", text)}
JSON_STYLES = {
    **_TABS,
    **_CURLY,
    **_NO_BREAK,
    "comments": lambda text: "// it's mine\n" + text.replace(",\n", ", // and /* so\n", 1),
    "trailing commas": lambda text: re.sub(r'(?<=[\w"\]}])\n(\s*[\]}])', r",\n\1", text),
    "python": lambda text: (
        text.replace('"', "'").replace("true", "True").replace("false", "False").replace("null", "None")
    ),
}
YAML_STYLES = {
    **_TABS,
    **_CURLY,
    **_NO_BREAK,
    "comments": lambda text: "---\n# it's mine\n" + text.replace("\n", "  # so\n", 1),
    "underscores": lambda text: re.sub(r"(?m)^[\w-]+", lambda key: key[0].replace("-", "_").title(), text),
}
