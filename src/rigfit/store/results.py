"""The JSON documents that `bench` and `tune` leave behind."""

import json
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rigfit.store.columns import read_object, storable_text
from rigfit.store.database import Database

KEPT_PER_MODEL = 200


@dataclass(frozen=True, slots=True)
class Result:
    kind: str
    model: str
    build: str
    at: float  # seconds since the epoch
    document: dict[str, Any]


class Results:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, kind: str, model: str, build: str, document: Mapping[str, Any], at: float | None = None) -> bool:
        """Whether it was kept."""
        group = (storable_text(kind), storable_text(model))
        row = (*group, storable_text(build), time.time() if at is None else at, json.dumps(dict(document)))

        def insert(db: sqlite3.Connection) -> bool:
            db.execute("INSERT INTO rigfit_results (kind, model, build, at, document) VALUES (?, ?, ?, ?, ?)", row)
            db.execute(
                "DELETE FROM rigfit_results WHERE id IN (SELECT id FROM rigfit_results"
                " WHERE kind = ? AND model = ? ORDER BY at DESC, id DESC LIMIT -1 OFFSET ?)",
                (*group, KEPT_PER_MODEL),
            )
            return True

        return self._database.write(insert, False)

    def find(
        self, kind: str, model: str | None = None, build: str | None = None, limit: int = -1
    ) -> tuple[Result, ...]:
        """The newest first. None matches any model or build."""
        query = (
            "SELECT kind, model, build, at, document FROM rigfit_results"
            " WHERE kind = ? AND model = coalesce(?, model) AND build = coalesce(?, build)"
            " ORDER BY at DESC, id DESC LIMIT ?"
        )
        values = (*(text and storable_text(text) for text in (kind, model, build)), limit)
        rows: list[Any] = self._database.read(lambda db: db.execute(query, values).fetchall(), [])
        return tuple(
            Result(row[0], row[1], row[2], row[3], document)
            for row in rows
            if (document := read_object(row[4])) is not None
        )
