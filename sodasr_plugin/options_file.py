"""Reading and writing options files, and parsing `key=value` overrides."""

import re
from pathlib import Path
from typing import Any

import yaml

from sodasr_plugin.errors import SodaError, format_error

MAX_BYTES = 1_000_000
_TEXT_KEY = re.compile(
    r"name|suffix|weights|checkpoint|arch|photo_list|resume_state|wat_site|dataroot_\w+|pretrain_\w+|\w+_root"
)
_FLOAT = ("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+0123456789.")


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` as a float, `0100` as decimal 100, and a directory named `2024_01` as a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
            if isinstance(value, yaml.ScalarNode) and not value.style and value.value == "None":
                value.tag = "tag:yaml.org,2002:null"
            elif (
                isinstance(value, yaml.ScalarNode) and _TEXT_KEY.fullmatch(key.value) and not value.tag.endswith("null")
            ):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    """Quotes strings that `_Loader` would read as another type, and writes lists in flow style."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def represent_path(self, data: Path) -> yaml.ScalarNode:
        return self.represent_str(str(data))

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_implicit_resolver(*_FLOAT)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Dumper.add_implicit_resolver(*_FLOAT)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), "N")
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)
_Dumper.add_multi_representer(Path, _Dumper.represent_path)


def parse_yaml(text: str | bytes, name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SodaError(f"{name}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise SodaError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise SodaError(f"{name}: {format_error(error)}") from None


def read_options(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SodaError(f"cannot read {path}: {format_error(error)}") from None
    if len(data) > MAX_BYTES:
        raise SodaError(f"{path} is larger than the limit for an options file, 1 MB")
    options = parse_yaml(data, str(path))
    if not isinstance(options, dict):
        raise SodaError(f"{path} is not an options file: it should hold lines of `key: value`")
    return options


def dump_options(options: dict[str, Any]) -> bytes:
    return yaml.dump(options, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6, encoding="utf-8")


def parse_override(entry: str) -> tuple[str, Any]:
    """Parse `train.optim_g.lr=1e-4`, or BasicSR's `train:optim_g:lr=1e-4`, into a dotted key and a value."""
    key, equals, text = (part.strip() for part in entry.partition("="))
    if not (key and equals):
        raise SodaError(f"'{entry}' should look like train.total_iter=500")
    key = key.replace(":", ".")
    if text in ("", "~", "None", "null"):
        return key, None
    return key, text if _TEXT_KEY.fullmatch(key.rpartition(".")[2]) else parse_yaml(text, key)


def get_option(options: Any, key: str) -> Any:
    """The value at a dotted key, or None."""
    for name in key.split("."):
        options = options.get(name) if isinstance(options, dict) else None
    return options


def set_option(options: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        if options.get(parent) is None:
            options[parent] = {}
        options = options[parent]
        if not isinstance(options, dict):
            raise SodaError(f"{key}: '{parent}' is a value, not a block of options")
    options[last] = value
