"""Read a config key by key, so that whatever was not read can be named afterwards."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from qworkbench.core.errors import SettingError, choices, real_number, whole_number
from qworkbench.core.files import plain_key

REQUIRED: Any = object()


class Section:
    """One mapping of the file. `path` is its place, such as "quant.weight". A key with no value counts as absent."""

    def __init__(self, content: Any, path: str = "", root: "Section | None" = None) -> None:
        if not isinstance(content, Mapping | None):
            raise SettingError(f"{path} cannot be {str(content)[:60]!r}.", "Indent its keys under it.")
        self.path = path
        self._root = root or self
        self._content: dict[str, tuple[str, Any]] = {}
        self._asked: dict[str, str] = {}
        self._sections: list[Section] = []
        self._idle: list[str] = []
        self._notices: list[str] = []
        self._root._sections.append(self)
        for key, value in (content or {}).items():
            if plain_key(key) in self._content:
                raise SettingError(f"{self.name(key)} is given twice, in two spellings.", "Keep one of them.")
            if value is not None:
                self._content[plain_key(key)] = str(key), value

    def __bool__(self) -> bool:
        return bool(self._content)

    def __contains__(self, key: str) -> bool:
        self._asked[plain_key(key)] = key
        return plain_key(key) in self._content

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self._content.values()]

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else str(key)

    def value(self, key: str, default: Any = None) -> Any:
        if key in self:
            return self._content[plain_key(key)][1]
        if default is REQUIRED:
            raise SettingError(f"The config has no {self.name(key)}.", "Add it, or check its spelling and indentation.")
        return default

    def section(self, key: str, required: bool = False) -> "Section":
        return Section(self.value(key, REQUIRED if required else None), self.name(key), self._root)

    def sections(self, key: str) -> list["Section"]:
        """For a key that holds one mapping, or a list of them."""
        if not isinstance(content := self.value(key, []), list):
            return [self.section(key)]
        return [Section(item, f"{self.name(key)}[{index}]", self._root) for index, item in enumerate(content)]

    def items(self, key: str, default: Any = ()) -> list[Any]:
        """For a key that holds one value, or a list of them."""
        value = self.value(key, default)
        items = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, str | int) and not isinstance(item, bool) for item in items):
            self.refuse(key, "Give a list of plain values.")
        return items

    def switch(self, key: str, default: Any = False) -> bool:
        if not isinstance(value := self.value(key, default), bool):
            self.refuse(key, "Give True or False, without quotes.")
        return value

    def count(self, key: str, default: Any = REQUIRED, least: int = 1, most: int | None = None) -> Any:
        value = self.value(key, default)
        return None if value is None else whole_number(self.name(key), value, least, most)

    def number(self, key: str, default: float, most: float = 1e9) -> float:
        return real_number(self.name(key), self.value(key, default), 0, most)

    def text(self, key: str, default: Any = None) -> Any:
        if not isinstance(value := self.value(key, default), str | None):
            self.refuse(key, "Give it in quotes.")
        return value.strip() if value else value

    def choice(self, key: str, known: Iterable[str], default: Any = REQUIRED) -> Any:
        spellings, value = {plain_key(name): name for name in known}, self.value(key, default)
        if value is not None and plain_key(value) not in spellings:
            self.refuse(key, f"Choose from: {', '.join(spellings.values())}.")
        return value if value is None else spellings[plain_key(value)]

    def refuse(self, key: str, remedy: str) -> NoReturn:
        raise SettingError(f"{self.name(key)} cannot be {self.value(key)!r}.", remedy)

    def cannot_honour(self, key: str, reason: str) -> None:
        """An error, if the key asks for anything."""
        if self.value(key):
            raise SettingError(f"{self.name(key)} cannot be honoured: {reason}.", "Take it out of the config.")

    def pass_over(self, *keys: str) -> None:
        """These change no result here."""
        self._root._idle += [self.name(key) for key in keys if key in self]

    def notify(self, notice: str) -> None:
        self._root._notices.append(notice)

    def notices(self) -> list[str]:
        """Call this on the whole file, once everything has been read."""
        unknown = []
        for section in self._sections:
            for plain, (key, _) in section._content.items():
                if plain not in section._asked:
                    advice = choices(key, section._asked.values())
                    advice = advice if advice.startswith("Did") else ""
                    unknown.append(f"{section.name(key)} means nothing here, so it is ignored. {advice}".strip())
        idle = ", ".join(dict.fromkeys(self._idle))
        idle = idle and f"These keys change no result here, so they are ignored: {idle}."
        return list(dict.fromkeys(filter(None, [*unknown, *self._notices, idle])))


def is_placeholder(path: str | None) -> bool:
    """LightCompress ships its files with paths such as "model path" and "/path/to/save/"."""
    return not path or path.startswith("/path/to/") or ("/" not in path and path.endswith((" path", "_path")))
