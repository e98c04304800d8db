"""Where a guard writes down what it remembers, for its next start and for its replicas.

A journal is a few append-only lists, called topics. Each guard appends its own records, and then reads all that came
before them. So all guards judge by one order of events, and two that get an image at once cannot both overlook it.
"""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clip_disco.errors import DiscoError

PAGE = 2000


class Unavailable(DiscoError):
    """The journal cannot be reached, so no query can be counted, and none is answered."""


class Journal:
    """This one keeps nothing."""

    def __init__(self) -> None:
        self._cursors: dict[str, Any] = {}

    def sync(self, topic: str, records: Sequence[bytes], keep: int, seconds: float) -> Iterator[list[bytes]]:
        """Append `records`, and give the unread ones before them, in pages. The topic keeps its latest `keep`."""
        with self._reaching():
            first, last = self._append(topic, records, keep, seconds) if records else (None, None)
            while page := self._read(topic, self._cursors.get(topic), first):
                self._cursors[topic] = page[-1][0]
                yield [record for _, record in page]
                if len(page) < PAGE:
                    break
            if records:
                self._cursors[topic] = last

    def _append(self, topic: str, records: Sequence[bytes], keep: int, seconds: float) -> tuple[Any, Any]:
        """In one step. The places of the first and the last."""
        return None, None

    def _read(self, topic: str, after: Any, before: Any) -> list[tuple[Any, bytes]]:
        return []

    def _errors(self) -> tuple[type[Exception], ...]:
        return ()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except self._errors() as error:
            raise Unavailable(f"The guard's memory cannot be reached: {error}") from None


class FileJournal(Journal):
    """An SQLite file, which the processes of one machine can share."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._tables = path, set[str]()
        with self._reaching():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")

    def _append(self, topic: str, records: Sequence[bytes], keep: int, seconds: float) -> tuple[int, int]:
        table, now = self._table(topic), time.time()
        with self._database as database:
            database.executemany(f"INSERT INTO {table} VALUES (NULL, ?, ?)", [(now, record) for record in records])
            (last,) = database.execute("SELECT last_insert_rowid()").fetchone()
            database.execute(f"DELETE FROM {table} WHERE place <= ? OR time < ?", (last - keep, now - seconds))
        return last - len(records) + 1, last

    def _read(self, topic: str, after: int | None, before: int | None) -> list[tuple[int, bytes]]:
        query = f"SELECT place, record FROM {self._table(topic)} WHERE place > ? AND place < ? ORDER BY place LIMIT ?"
        return self._database.execute(query, (after or 0, before or 2**62, PAGE)).fetchall()

    def _table(self, topic: str) -> str:
        if topic not in self._tables:
            self._database.executescript(
                f"CREATE TABLE IF NOT EXISTS {topic} (place INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, record BLOB);"
                f"CREATE INDEX IF NOT EXISTS {topic}_time ON {topic} (time)"
            )
            self._tables.add(topic)
        return topic

    def _errors(self) -> tuple[type[Exception], ...]:
        return sqlite3.Error, OSError


class RedisJournal(Journal):
    """A Redis stream for each topic, which replicas on any machine can share."""

    def __init__(self, client: Any) -> None:
        super().__init__()
        self._client = client

    def _append(self, topic: str, records: Sequence[bytes], keep: int, seconds: float) -> tuple[bytes, bytes]:
        key, steps = f"clip_disco:{topic}", self._client.pipeline(transaction=True)
        for record in records:
            steps.xadd(key, {"record": record}, maxlen=keep)
        steps.xtrim(key, minid=max(0, int(1000 * (time.time() - seconds)))).expire(key, int(seconds) + 1)
        places = steps.execute()[: len(records)]
        return places[0], places[-1]

    def _read(self, topic: str, after: bytes | None, before: bytes | None) -> list[tuple[bytes, bytes]]:
        ends = b"(" + after if after else "-", b"(" + before if before else "+"
        return [(place, fields[b"record"]) for place, fields in self._client.xrange(f"clip_disco:{topic}", *ends, PAGE)]

    def _errors(self) -> tuple[type[Exception], ...]:
        from redis import RedisError  # optional

        return (RedisError,)
