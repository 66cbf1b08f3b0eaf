"""A file's keys, read so that one which changes the maths cannot be overlooked."""

from typing import Any

import numpy as np

from tileq.files import Model

Settings = dict[str, Any]  # Of a transformers config.
_REQUIRED = object()


class Keys:
    """The architecture's own keys. Those that nothing has asked for are left in `unread`."""

    def __init__(self, file: Model) -> None:
        self.file, self._prefix = file, f"{file.keys['general.architecture']}."
        self.unread = {key for key in file.keys if key.startswith(self._prefix)}

    def __call__(self, name: str, default: Any = _REQUIRED) -> Any:
        key = self._prefix + name
        self.unread.discard(key)
        value = self.file.keys.get(key, default)
        if value is _REQUIRED:
            raise ValueError(f"the key {key} is missing")
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

    def size(self, name: str, default: Any = _REQUIRED) -> int:
        value = self(name, default)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{self._prefix}{name} must be one positive integer, not {value}")
        return value

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors
