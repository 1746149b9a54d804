"""Validating options against types and signatures. Every error names the option's path."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from sodasr_plugin.errors import ErrorCollector, SodaError, format_error, suggest_name

UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]
Fraction = Annotated[float, Field(ge=0, le=1)]
ComponentConfig = dict[str, Any]
"""`{type: Name, ...}`, validated against the signature of the class or function that it names."""

_BASICSR_KEY_HINTS = {
    "gt_size": "; training has no ground truth: remove it, and set lq_size to gt_size divided by the scale",
    "meta_info_file": "; remove it: images are found by listing dataroot_lq, or named in photo_list",
    "filename_tmpl": "; remove it: it pairs files with ground truth",
    "net_d_iters": "; remove it: the discriminator is updated in every iteration",
    "net_d_init_iters": "; remove it: the discriminator is updated in every iteration",
    "pretrain_network_d": "; remove it: the discriminator starts untrained",
}
"""For keys of BasicSR's supervised options files, where the nearest valid name would mislead."""


class Options(BaseModel):
    """An immutable group of options that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


def parse_value[T](expected_type: type[T], value: Any, option_path: str = "") -> T:
    """Return `value` converted to `expected_type`. Raises one `SodaError` that lists every invalid option."""
    try:
        return TypeAdapter(expected_type).validate_python(value)
    except ValidationError as error:
        messages: dict[str, str] = {}
        for problem in error.errors():
            # pydantic also lists the union branches that it tried.
            keys = [str(key) for key in problem["loc"] if str(key).isidentifier() and key not in ("float", "int")]
            if problem["type"] == "extra_forbidden":
                keys = [*keys, str(problem["loc"][-1])] if keys[-1:] != [problem["loc"][-1]] else keys
                message = _describe_unknown_key(keys[-1], _list_option_names(expected_type, keys[:-1]))
            else:
                message = _describe_problem(problem)
            messages.setdefault(".".join(filter(None, [option_path, *keys])) or "options", message)
        raise SodaError("\n".join(f"{path}: {message}" for path, message in messages.items())) from None


def _describe_problem(problem: Mapping[str, Any]) -> str:
    if cause := problem.get("ctx", {}).get("error"):
        return str(cause)
    if problem["type"] == "missing" or problem["input"] is None:
        return "this option is required"
    message = "expected a mapping of options" if problem["type"] in ("model_type", "dict_type") else problem["msg"]
    return f"{message[0].lower()}{message[1:]}, not {problem['input']!r}"


def _describe_unknown_key(key: str, valid_names: Any) -> str:
    return f"unknown option{_BASICSR_KEY_HINTS.get(key) or suggest_name(key, valid_names)}"


def _list_option_names(annotation: Any, keys: list[str]) -> Iterator[str]:
    """Yield the field names of the `Options` class that `keys` lead to from `annotation`."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        for argument in get_args(annotation):
            yield from _list_option_names(argument, keys)
    elif not keys:
        yield from annotation.model_fields
    elif keys[0] in annotation.model_fields:
        yield from _list_option_names(annotation.model_fields[keys[0]].annotation, keys[1:])


def find_component(registry: Any, config: Mapping[str, Any], option_path: str) -> Callable[..., Any]:
    """Return the entry of a BasicSR registry or a dict that `config["type"]` names."""
    entries = {name.removesuffix("_basicsr"): registry.get(name) for name in sorted(registry.keys(), reverse=True)}
    name = config.get("type")
    if not isinstance(name, str):
        raise SodaError(f"{option_path}.type: this option is required")
    if name not in entries:
        raise SodaError(f"{option_path}.type: unknown type '{name}'{suggest_name(name, entries)}")
    return entries[name]


def validate_arguments(
    target: Callable[..., Any], config: Mapping[str, Any], option_path: str, strict: bool = False
) -> dict[str, Any]:
    """Return `config` as keyword arguments of `target`. Types are checked only if `target` is the plugin's.

    With `strict`, a key is rejected even if `target` would accept it in `**kwargs`.
    """
    parameters = inspect.signature(target).parameters
    is_internal = target.__module__.startswith("sodasr_plugin")
    accepts_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {key: value for key, value in config.items() if key != "type"}
    with ErrorCollector() as errors:
        for key, value in arguments.items():
            with errors.collect_errors():
                if key not in parameters and (is_internal or strict or not accepts_any_key):
                    raise SodaError(f"{option_path}.{key}: {_describe_unknown_key(str(key), parameters)}")
                if is_internal:
                    arguments[key] = parse_value(parameters[key].annotation, value, f"{option_path}.{key}")
                elif isinstance(value, str) and key in parameters and _accepts_number(parameters[key], value):
                    arguments[key] = parse_value(int if value.isdigit() else float, value, f"{option_path}.{key}")
    return arguments


def _accepts_number(parameter: inspect.Parameter, text: str) -> bool:
    """External constructors are unannotated, so infer the type from the default or, without one, from `text`."""
    return type(parameter.default) in (int, float) or (parameter.default is parameter.empty and text.isdigit())


def build_component(registry: Any, config: Mapping[str, Any], option_path: str, *args: Any, **defaults: Any) -> Any:
    """Construct the component that `config` describes. `defaults` fill arguments that it accepts and `config` lacks."""
    target = find_component(registry, config, option_path)
    accepted = {key: value for key, value in defaults.items() if key in inspect.signature(target).parameters}
    arguments = validate_arguments(target, config, option_path)
    try:
        return target(*args, **(accepted | arguments))
    except Exception as error:  # External constructors reject arguments with any exception.
        raise SodaError(f"{option_path}: {error if isinstance(error, SodaError) else format_error(error)}") from error
