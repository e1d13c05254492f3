"""Reads and writes the history. Each write is committed before it returns."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from eke.engine import Engine
from eke.errors import EkeError
from eke.files import data_dir
from eke.hardware import Machine
from eke.measure import Measurement, Trial, Workload
from eke.model import Model
from eke.settings import Settings
from eke.store.schema import migrate


@dataclass(frozen=True)
class Profile:
    """The last winner for one model on one machine."""

    run: int
    settings: Settings
    measurement: Measurement
    engine_path: Path
    engine_identity: str


class History:
    """Opens history.db in eke's data folder, or the file given."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or data_dir() / "history.db"
        with self._explained():
            self._db = sqlite3.connect(self.path, timeout=30)
            try:
                migrate(self._db, self.path)
            except BaseException:
                self._db.close()
                raise

    def start_run(
        self, kind: str, model: Model, machine: Machine, engine: Engine, workload: Workload
    ) -> int:
        with self._explained(), self._db:
            return self._insert(
                "runs",
                kind=kind,
                started=_now(),
                eke_version=version("eke"),
                model_id=model.identity,
                model_path=str(model.path),
                machine_id=machine.identity,
                machine=json.dumps(asdict(machine)),
                engine_id=engine.identity,
                engine_path=str(engine.path),
                workload=json.dumps(asdict(workload)),
            )

    def add_trial(self, run: int, trial: Trial) -> None:
        taken = trial.measurement
        with self._explained(), self._db:
            self._insert(
                "trials",
                run=run,
                finished=_now(),
                settings=json.dumps(asdict(trial.settings)),
                status=trial.status,
                t_pp=taken and taken.t_pp,
                t_tg=taken and taken.t_tg,
                detail=trial.detail,
                log=trial.log,
            )

    def finish_run(
        self, run: int, result: Mapping[str, Any], best: Settings, taken: Measurement
    ) -> None:
        """Keeps the run's result, and makes `best` its model's profile on its machine."""
        with self._explained(), self._db:
            self._db.execute(
                "UPDATE runs SET finished = ?, result = ? WHERE id = ?",
                (_now(), json.dumps(result), run),
            )
            self._db.execute(
                "REPLACE INTO profiles (model_id, machine_id, run, settings, t_pp, t_tg) "
                "SELECT model_id, machine_id, id, ?, ?, ? FROM runs WHERE id = ?",
                (json.dumps(asdict(best)), taken.t_pp, taken.t_tg, run),
            )

    def trials(self, run: int) -> list[Trial]:
        with self._explained():
            rows = self._db.execute(
                "SELECT settings, status, workload, t_pp, t_tg, detail, log "
                "FROM trials JOIN runs ON run = runs.id WHERE run = ? ORDER BY trials.id",
                (run,),
            ).fetchall()
        return [
            Trial(_settings(settings), status, _taken(*times) if status == "ok" else None, why, log)
            for settings, status, *times, why, log in rows
        ]

    def profile(self, model: Model, machine: Machine) -> Profile | None:
        with self._explained():
            row = self._db.execute(
                "SELECT run, settings, workload, t_pp, t_tg, engine_path, engine_id "
                "FROM profiles AS p JOIN runs ON run = id "
                "WHERE p.model_id = ? AND p.machine_id = ?",
                (model.identity, machine.identity),
            ).fetchone()
        if row is None:
            return None
        run, settings, *times, engine_path, engine_id = row
        return Profile(run, _settings(settings), _taken(*times), Path(engine_path), engine_id)

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _insert(self, table: str, **row: object) -> int:
        # SQLite takes only valid UTF-8, which a file's name need not be.
        values = [
            os.fsencode(value).decode(errors="replace") if isinstance(value, str) else value
            for value in row.values()
        ]
        sql = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return self._db.execute(sql, values).lastrowid or 0

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise EkeError(
                f"Cannot use {self.path} ({error}). Check the disk; if the file is damaged, "
                "move it aside and eke will start a new history."
            ) from error


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _settings(text: str) -> Settings:
    fields = json.loads(text)
    return Settings(**{**fields, "extra": tuple(fields.get("extra", ()))})


def _taken(workload: str, t_pp: float, t_tg: float) -> Measurement:
    return Measurement(Workload(**json.loads(workload)), t_pp, t_tg)
