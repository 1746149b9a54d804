"""Write the tables of docs/options.md from the options' types. With `--check`, only say whether they are current."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from sodasr_plugin.analysis import options as analysis_options
from sodasr_plugin.data.datasets import DatasetOptions
from sodasr_plugin.schema import Options
from sodasr_plugin.training import options
from sodasr_plugin.training.loss_config import LOSS_OPTIONS

PAGE = Path(__file__).parents[1] / "docs/options.md"


def format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return (
        ""
        if field.default is None
        else f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"
    )


def format_table(name: str) -> Iterator[str]:
    if name == "LOSS_OPTIONS":
        yield "| Key | Default `type` | Logged as | Purpose |\n|---|---|---|---|"
        for key, option in LOSS_OPTIONS.items():
            purpose = options.TrainOptions.model_fields[key].description
            yield f"| `{key}` | `{option.default_type}` | `{option.log_key}` | {purpose} |"
        return
    namespace = vars(options) | vars(analysis_options) | {"DatasetOptions": DatasetOptions}
    options_class: type[Options] = namespace[name]
    yield "| Key | Default | Meaning |\n|---|---|---|"
    yield from (
        f"| `{key}` | {format_default(f)} | {f.description} |"
        for key, f in options_class.model_fields.items()
        if f.description and key not in LOSS_OPTIONS
    )


def main() -> None:
    page = PAGE.read_text(encoding="utf-8")
    current = re.sub(
        r"(<!-- (\w+) -->\n)(\|.*\n)*", lambda match: match[1] + "\n".join(format_table(match[2])) + "\n", page
    )
    if "--check" not in sys.argv:
        PAGE.write_text(current, encoding="utf-8")
    elif current != page:
        sys.exit(f"{PAGE} is out of date; run scripts/options_page.py")


if __name__ == "__main__":
    main()
