"""pydantic's findings about a cluster, in the terms of the user's file."""

from pydantic import ValidationError

from cost_models.cluster import Cluster, Section
from cost_models.errors import printable, quoted, suggestion

_MOST_LISTED = 12


def describe_problems(error: ValidationError) -> str:
    """Every offending key, one to a line."""
    lines, missing = [], []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        match problem["type"]:
            case "missing":
                missing.append(key)
            case "extra_forbidden":
                lines.append(f"unknown key {quoted(key)}.{_hint(key)}")
            case "value_error":
                lines.append(f"{key}: {problem['ctx']['error']}")
            case "model_type":
                lines.append(f"{key}: {quoted(problem['input'])} should be a table.{_keys_of(key)}")
            case _:
                rule = printable(problem["msg"].removeprefix("Input ").removeprefix("String "))
                lines.append(f"{key}: {quoted(problem['input'])} {rule}.")
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more."]
    if missing:
        lines.append(f'missing {", ".join(missing)}. Add what is missing, or start from a preset with base = "h100".')
    return lines[0] if len(lines) == 1 else "\n  ".join(["it has several problems.", *lines])


def _sections() -> dict[str, list[str]]:
    """The keys of each table; the top level is the table without a name."""
    sections = {"": ["base", *Cluster.model_fields]}
    for name, field in Cluster.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            sections[name] = list(field.annotation.model_fields)
    return sections


def _hint(key: str) -> str:
    section, _, word = key.rpartition(".")
    sections = _sections()
    # A right key in the wrong table is as common as a misspelling: in TOML, all that follows a header belongs to it.
    homes = [f"[{name}]" if name else "the top level" for name, keys in sections.items() if word in keys]
    if homes:
        return f" '{word}' belongs in {' or '.join(homes)}."
    everywhere = [f"{name}.{field}" for name, fields in sections.items() if name for field in fields]
    return suggestion(word, sections.get(section, ())) or suggestion(key, everywhere) or _keys_of(section)


def _keys_of(section: str) -> str:
    sections = _sections()
    return f" The keys here are {', '.join(sections.get(section, sections['']))}."
