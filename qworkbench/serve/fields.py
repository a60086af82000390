"""Read a request's JSON a field at a time, and know which fields were never read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qworkbench.core.errors import SettingError, real_number, whole_number
from qworkbench.core.files import decode, json_decoder, json_error


class Fields:
    """A field that is null counts as absent."""

    def __init__(self, record: Any, name: str, notices: Sequence[str] = ()) -> None:
        if not isinstance(record, dict):
            raise SettingError(f"{name} is not a JSON object.", 'Write it as {"name": value, ...}.')
        self._unread = {key: value for key, value in record.items() if value is not None}
        self.notices = notices
        self._inner: list[Fields] = []

    @classmethod
    def of_body(cls, body: bytes) -> "Fields":
        """The content type is not looked at, since `curl -d` calls everything a form."""
        text, notices = decode(body, "The body")
        try:
            record = json_decoder("The body").decode(text)
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise SettingError("The body escapes half of a character.", "Send both of its surrogates.") from None
        except (RecursionError, ValueError) as error:
            raise SettingError(json_error(error, "The body").cause, "Send one JSON object.") from None
        return cls(record, "The body", notices)

    @property
    def unread(self) -> list[str]:
        return [*self._unread, *(key for inner in self._inner for key in inner.unread)]

    def take(self, key: str, default: Any = None) -> Any:
        return self._unread.pop(key, default)

    def ignore(self, names: Iterable[str]) -> None:
        """Count these as unread after all."""
        self._unread |= dict.fromkeys(names)

    def within(self, key: str) -> "Fields":
        self._inner.append(Fields(self.take(key, {}), key))
        return self._inner[-1]

    def whole(self, key: str, default: Any, least: int, most: int | None = None) -> Any:
        value = self.take(key, default)
        value = int(value) if isinstance(value, float) and value.is_integer() else value  # JSON has one kind of number
        return None if value is None else whole_number(key, value, least, most)

    def real(self, key: str, default: float, least: float, most: float) -> float:
        return real_number(key, self.take(key, default), least, most)

    def switch(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.take(key, default), bool):
            raise SettingError(f"{key} cannot be {value!r}.", "Give true or false, without quotes.")
        return value

    def refuse(self, harmless: Mapping[str, Sequence[Any]]) -> None:
        """What we cannot do is an error, unless the field is empty or has a value that asks for nothing."""
        for key, values in harmless.items():
            if (value := self.take(key)) and value not in values:
                raise SettingError(f"This server cannot honour {key}.", "Leave it out.")
