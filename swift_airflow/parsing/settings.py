"""Parse and validate settings from keyword arguments, rendered templates and flags."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, replace
from datetime import date
from typing import Any

import msgspec

from swift_airflow.core.settings import EvaluationSettings, FitSettings, FlagStyle
from swift_airflow.exceptions import InputError

SettingsClass = type[FitSettings] | type[EvaluationSettings]
# Settings by name, not yet validated. None leaves a setting unchanged.
SettingOverrides = Mapping[str, object]
type FlagValue = str | bool | tuple[str, ...] | None


@dataclass(frozen=True)
class Setting:
    """One field of a settings class."""

    name: str
    annotation: Any
    default: object  # None for a list or a dict, which must not be shared between owners.
    description: str
    flag_style: FlagStyle
    flag: str
    templated: bool

    def validate_value(self, value: object) -> Any:
        """Convert a value to the setting's type, or raise an error that states the constraint."""
        if isinstance(value, str) and self.flag_style == "list":
            value = [value]
        try:
            builtins = msgspec.to_builtins(value, enc_hook=_convert_to_builtin)
            return msgspec.convert(builtins, self.annotation, strict=False)
        except msgspec.ValidationError, AttributeError:
            constraint = _describe_type(msgspec.inspect.type_info(self.annotation))
            raise InputError(
                f"{self.name} must be {constraint}; got {value!r:.100}.", code="invalid_setting"
            ) from None

    def from_flag(self, flag_value: FlagValue) -> object:
        """Parse the value of the flag. One empty string means an empty list."""
        if flag_value == ():
            return None
        if isinstance(flag_value, tuple):
            items = [item for item in flag_value if item]
            if self.flag_style == "pairs":
                if not all("=" in item for item in items):
                    raise InputError(f"{self.flag} must be NAME=VALUE.", code="invalid_setting")
                return dict(item.rpartition("=")[::2] for item in items)
            return items
        if isinstance(flag_value, str) and self.flag_style == "json":
            try:
                return json.loads(flag_value)
            except ValueError as error:
                raise InputError(
                    f"{self.flag} must be JSON: {error}.", code="invalid_setting"
                ) from None
        return flag_value

    def to_flags(self, value: object) -> list[str]:
        """Format a value as command-line arguments."""
        if self.flag_style == "switch":
            return [self.flag if value else self.flag.replace("--", "--no-", 1)]
        if isinstance(value, dict):
            items = [f"{name}={item}" for name, item in value.items()]
        elif isinstance(value, list):
            items = value
        else:
            items = [str(value)]
        return [argument for item in items or [""] for argument in (self.flag, item)]


def list_settings(settings_class: SettingsClass) -> list[Setting]:
    """List the settings of a class, in order."""
    return [
        Setting(
            name=field.name,
            annotation=field.type,
            default=None if field.default is MISSING else field.default,
            description=field.metadata["description"],
            flag_style=field.metadata["flag_style"],
            flag=field.metadata["flag"] or "--" + field.name.replace("_", "-"),
            templated=field.metadata["templated"],
        )
        for field in fields(settings_class)
    ]


def get_setting_values(owner: object, settings_class: SettingsClass) -> dict[str, object]:
    """Read a class's settings from the attributes of a monitor or an operator."""
    return {setting.name: getattr(owner, setting.name) for setting in list_settings(settings_class)}


def validate_settings[T: (FitSettings, EvaluationSettings)](
    base: T, overrides: SettingOverrides
) -> T:
    """Return `base` with the overrides applied. A template may give a number as a string."""
    changes = {}
    for setting in list_settings(type(base)):
        value = overrides.get(setting.name)
        if value is not None:
            changes[setting.name] = setting.validate_value(value)
    return replace(base, **changes)


def split_names(value: object) -> list[str]:
    """List the names in a form's field, which can have blank lines or a pasted list literal."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [name for item in value for name in split_names(item)]
    text = str(value).strip()
    if text.startswith(("[", "(", '"', "'")):
        with suppress(ValueError, SyntaxError, TypeError):
            literal = ast.literal_eval(text)
            items = literal if isinstance(literal, list | tuple) else [literal]
            if all(isinstance(item, str) for item in items):
                return split_names(items)
    return [name for line in text.splitlines() if (name := line.strip())]


def _convert_to_builtin(value: Any) -> object:
    # Apart from timestamps, NumPy's and pandas' values all have `tolist`.
    return value.isoformat() if isinstance(value, date) else value.tolist()


def _describe_type(info: msgspec.inspect.Type) -> str:
    """Describe a type with its constraints, such as "a float in [1e-06, 1)"."""
    match info:
        case msgspec.inspect.IntType() | msgspec.inspect.FloatType():
            noun = "an integer" if isinstance(info, msgspec.inspect.IntType) else "a float"
            if info.ge is None:
                return noun
            upper_bound = f"{info.le}]" if info.le is not None else f"{info.lt or 'inf'})"
            return f"{noun} in [{info.ge}, {upper_bound}"
        case msgspec.inspect.LiteralType():
            return f"one of {list(info.values)}"
        case msgspec.inspect.UnionType():
            return " or ".join(map(_describe_type, info.types))
        case msgspec.inspect.ListType():
            return f"a list whose items are {_describe_type(info.item_type)}"
        case msgspec.inspect.DictType():
            return f"a dict from a name to {_describe_type(info.value_type)}"
        case msgspec.inspect.BoolType():
            return "a boolean"
        case msgspec.inspect.NoneType():
            return "None"
    return "a string"
