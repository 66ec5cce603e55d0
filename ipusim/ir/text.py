"""Attributes and settings as the printed IR shows them. Equal ones print alike."""

from dataclasses import MISSING, fields
from enum import Enum
from typing import Any

import numpy as np

from ipusim.dtypes import short_name


def changed_fields(record: Any) -> list[str]:
    values = ((field, getattr(record, field.name)) for field in fields(record) if field.repr)
    return [
        f"{field.name}={attribute(value)}"
        for field, value in values
        if field.default is MISSING or repr(value) != repr(field.default)
    ]


def attribute(value: Any) -> str:
    match value:
        case tuple() | list():
            return f"({','.join(map(attribute, value))})"
        case frozenset():
            return attribute(sorted(value))
        case range():
            return f"{value.start}:{value.stop}" + (f":{value.step}" if value.step != 1 else "")
        case np.dtype():
            return short_name(value)
        case Enum():
            return str(value.value)
        case float():
            return f"{value:.6g}"
        case str() | np.generic():
            return str(value)
    return repr(value)
