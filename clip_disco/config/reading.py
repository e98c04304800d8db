"""Read a YAML file and `key.sub=value` overrides into typed settings."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from clip_disco.errors import DiscoError

MAX_FILE_BYTES = 8 * 2**20  # room for a description of each of 21,000 classes
NULL = re.compile(r"^(null|Null|NULL|~)$")  # not an empty value: that is more often one left out
GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")  # 10.000 is ten thousand in much of the world
EXPONENT = re.compile(r"\d+(\.\d+)?[eE]\+?\d{1,2}")


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Item = TypeVar("Item")
OneOrMore = Annotated[list[Item], Field(min_length=1), BeforeValidator(as_list)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def _parse_fraction(value: Any) -> Any:
    if not isinstance(value, str) or "/" not in value:
        return value
    try:
        return float(Fraction(value.replace(" ", "")))
    except ValueError, ZeroDivisionError:
        raise ValueError("should be a number or a fraction such as 8/255") from None


Radius = Annotated[float, Field(gt=0), BeforeValidator(_parse_fraction)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read_whole_numbers(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        whole = {key for key, field in cls.model_fields.items() if _scalar_types(field.annotation) == {int}}
        return {key: _whole_number(key, value) if key in whole else value for key, value in values.items()}

    def changed(self, keys: Mapping[str, Any]) -> Self:
        """A copy with other values, which are not checked, for keys with dotted names."""
        copy = self
        for key, value in keys.items():
            name, _, rest = key.partition(".")
            copy = copy.model_copy(update={name: getattr(copy, name).changed({rest: value}) if rest else value})
        return copy


def _scalar_types(annotation: Any) -> set[type]:
    if annotation in (int, float, str):
        return {annotation}
    return set().union(*map(_scalar_types, get_args(annotation)))


class _BadValue(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _whole_number(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_whole_number(key, item) for item in value]
    if isinstance(value, str) and GROUPED.fullmatch(value.strip()):
        digits = re.sub(r"\D", "", value)
        raise _BadValue(key, f"the mark in {value} could divide thousands or decimals: write {digits} if you mean that")
    if isinstance(value, str) and EXPONENT.fullmatch(value) and Decimal(value) == int(Decimal(value)):
        return int(Decimal(value))
    return value


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for each field's type to convert: `1e-4` may be a rate or a folder's name."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", NULL, ["n", "N", "~"])


def read_settings[SettingsT: Settings](
    kind: type[SettingsT], path: str | Path | None, overrides: Sequence[str] = (), keys: Mapping[str, Any] | None = None
) -> SettingsT:
    """`keys` come from Python, with dotted names or as nested dictionaries."""
    return validate(kind, read_values(path, overrides, keys))


def read_values(path: str | Path | None, overrides: Sequence[str] = (), keys: Mapping[str, Any] | None = None) -> dict:
    values = {} if path is None else _read_file(Path(path))
    for override in overrides:
        _apply_override(values, override)
    _update(values, keys or {})
    return values


def overridden[SettingsT: Settings](settings: SettingsT, keys: Mapping[str, Any]) -> SettingsT:
    """`keys` have dotted names, or are nested dictionaries."""
    values = settings.model_dump()
    _update(values, keys)
    return validate(type(settings), values)


def validate[SettingsT: Settings](kind: type[SettingsT], values: Any) -> SettingsT:
    """Check `values` against `kind`, naming every key that is unknown or has a bad value."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise DiscoError("\n".join(_describe(problem) for problem in error.errors())) from None


def _describe(problem: Any) -> str:
    # Parts in angle brackets are the tags of a union's members, which users never type.
    error = problem.get("ctx", {}).get("error")
    place = (*problem["loc"], error.key) if isinstance(error, _BadValue) else problem["loc"]
    key = ".".join(str(part) for part in place if not str(part).startswith("<"))
    if problem["type"] == "extra_forbidden":
        return f"{key}: unknown key"
    if problem["type"] == "missing":
        return f"{key}: must be set"
    if problem["type"] == "model_type":
        return f"{key}: should be a section of keys, got {problem['input']!r:.80}"
    message = problem["msg"].removeprefix("Value error, ")
    if not isinstance(problem["input"], dict):
        message += f", got {problem['input']!r:.80}"
    return f"{key}: {message}" if key else message


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DiscoError(f"{origin} is not valid YAML: {error}") from None


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DiscoError(f"{path}: no such file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DiscoError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a settings file")
    values = _parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(values, dict):
        raise DiscoError(f"{path} should hold `key: value` lines")
    return values


def _apply_override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise DiscoError(f"`{override}` should have the form key=value")
    # Anything else is taken as typed, so that a path may hold `#` or `: `.
    is_yaml = text.startswith(("[", "{")) or NULL.match(text)
    section, name = _section_of(values, key)
    section[name] = _parse_yaml(text, f"The value of {key}") if is_yaml else text


def _update(values: dict[str, Any], keys: Mapping[str, Any], is_dotted: bool = True) -> None:
    for key, value in keys.items():
        section, name = _section_of(values, key) if is_dotted else (values, key)
        if isinstance(value, dict) and isinstance(section.get(name), dict):
            _update(section[name], value, is_dotted=False)  # a class's name may hold a dot
        else:
            section[name] = value


def _section_of(values: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise DiscoError(f"{key}: unknown key")
    return values, name
