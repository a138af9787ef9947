"""Typed, frozen records for everything that is configured or saved."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import to_jsonable_python

from tokacore.errors import UserError, unknown


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return data

    @classmethod
    def parse(cls, data: object, origin: object, context: object = None) -> Self:
        """Validate `data`, blaming `origin` (a file, or the options) for the first thing wrong with it."""
        try:
            return cls.model_validate(data, context=context)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            ours = first["type"] == "value_error"
            problem = first["ctx"]["error"] if ours else f"{first['msg']}, not {first['input']!r:.60}"
            problem = "it is missing" if first["type"] == "missing" else problem
            raise UserError(": ".join(str(part) for part in (origin, where, problem) if part)) from None


def fingerprint(*parts: object) -> str:
    """A digest of records and plain values."""
    return hashlib.sha256(json.dumps(to_jsonable_python(parts), sort_keys=True).encode()).hexdigest()[:16]


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`base` with the values of `over`, table by table."""
    both = {key for key in over if isinstance(base.get(key), dict) and isinstance(over[key], dict)}
    return base | over | {key: merged(base[key], over[key]) for key in both}
