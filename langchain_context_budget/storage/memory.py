"""Keep entries in this process, in bounded memory."""

import threading

from cachetools import LRUCache

_BYTES_PER_ENTRY = 400


class Memory:
    """The most recently used entries, by thread, kind and key. Safe to share between threads."""

    def __init__(self, size: int) -> None:
        self._entries: LRUCache[tuple[str, str, str], str] = LRUCache(
            size, lambda text: len(text) + _BYTES_PER_ENTRY
        )
        self._lock = threading.Lock()

    def get(self, thread: str, kind: str, key: str) -> str | None:
        """An entry, if it is still here."""
        with self._lock:
            return self._entries.get((thread, kind, key))

    def put(self, thread: str, kind: str, key: str, text: str) -> bool:
        """Keep an entry. False if it alone is larger than the memory."""
        if fits := len(text) + _BYTES_PER_ENTRY <= self._entries.maxsize:
            with self._lock:
                self._entries[thread, kind, key] = text
        return fits

    def delete(self, thread: str, kind: str, key: str) -> None:
        """Drop an entry, if it is here."""
        with self._lock:
            self._entries.pop((thread, kind, key), None)

    def forget(self, thread: str) -> list[str]:
        """Drop one thread's entries, and give the kind of each."""
        with self._lock:
            keys = [key for key in self._entries if key[0] == thread]
            for key in keys:
                del self._entries[key]
        return [kind for _, kind, _ in keys]

    def clear(self) -> None:
        """Drop every entry, as a restart would."""
        with self._lock:
            self._entries.clear()
