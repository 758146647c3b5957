import os
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rigfit.store import ActivityRow, Store, default_store
from rigfit.store.database import Database
from rigfit.store.schema import MIGRATIONS

ROW = ActivityRow(1.0, "m", "/v1/completions", 200)
PRELUDE = """
import os, sys
from pathlib import Path
from rigfit.store import ActivityRow, Store
path, row = Path(sys.argv[1]), ActivityRow(1.0, "m", "/v1/completions", 200, error_msg="x" * 500)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "rigfit.db"


def child(path, script):
    argv = [sys.executable, "-c", PRELUDE + script, path]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def total(store):
    return store.activity.page()["total"]


def sql(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return [db.execute(statement).fetchall() for statement in statements][-1]


def filled(path, count=1):
    with Store(path) as store:
        store.activity.add([ROW] * count)


def test_history_outlives_the_process_in_private_files(path):
    filled(path)
    with Store(path) as store:
        assert store.activity.add([ROW]) == range(2, 3)
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in (path.parent, *path.parent.iterdir())}
    assert modes == {"state": 0o700, "rigfit.db": 0o600, "rigfit.db-wal": 0o600, "rigfit.db-shm": 0o600}


def test_a_reader_leaves_no_file_behind(rigfit_home):
    with default_store(create=False) as store:
        assert (total(store), list(rigfit_home.iterdir())) == (0, [])
    filled(rigfit_home / "rigfit.db")
    with default_store(create=False) as store:
        assert total(store) == 1


def test_an_older_file_is_migrated_once_and_keeps_its_rows(path):
    with closing(Database(path, migrations=MIGRATIONS[:1])) as first:
        first.write(lambda db: db.execute("INSERT INTO rigfit_activity (at) VALUES (1)"), None)
    later = (*MIGRATIONS, lambda db: db.execute("ALTER TABLE rigfit_activity ADD COLUMN host DEFAULT 'here'"))
    for _ in range(2):
        with closing(Database(path, migrations=later)) as database:
            assert database.problems == ()
    assert sql(path, "SELECT host FROM rigfit_activity") == [("here",)]


def test_a_migration_that_fails_changes_nothing(path):
    filled(path)
    broken = (*MIGRATIONS, lambda db: db.execute("DELETE FROM rigfit_activity"), lambda db: db.execute("NONSENSE"))
    with closing(Database(path, migrations=broken)) as database:
        assert database.path is None
    with Store(path) as store:
        assert (total(store), store.problems) == (1, ())


def test_a_newer_file_is_left_untouched(path):
    filled(path)
    sql(path, "UPDATE rigfit_schema SET version = 99", "PRAGMA journal_mode = DELETE")
    before = path.read_bytes()
    with Store(path) as store:
        assert store.activity.add([ROW]) == range(1, 2)
        assert store.path is None
        assert "a newer rigfit wrote it (schema 99" in store.problems[0]
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_corrupt_files_are_set_aside_and_never_overwritten(path):
    path.parent.mkdir()
    contents = [b"not a database " * 100, b"nor is this " * 100]
    for content in contents:
        path.write_bytes(content)
        told = []
        with Store(path, told.append) as store:
            assert (store.activity.add([ROW]), store.path) == (range(1, 2), path)
        assert len(told) == 1
        assert "set aside as rigfit.db.corrupt-" in told[0]
    assert [file.read_bytes() for file in sorted(path.parent.glob("*.corrupt-*"))] == contents


def test_damage_deep_in_the_file_is_met_later_and_other_users_follow_to_the_fresh_file(path):
    filled(path, 5000)
    with path.open("r+b") as file:
        file.seek(20 * 4096)
        file.write(b"\xff" * 8 * 4096)
    with Store(path) as finder, Store(path) as other:
        assert finder.problems == ()
        assert finder.activity.stats()["total_requests"] == 0
        assert "is corrupt" in finder.problems[0]
        finder.activity.add([ROW])
        assert other.activity.add([ROW]) == range(2, 3)
        assert (total(finder), other.problems) == (2, ())


def test_a_row_that_is_damaged_inside_is_skipped(path):
    filled(path)
    sql(path, "INSERT INTO rigfit_observations VALUES (1, 0, '', '', '', '', '', 0, CAST(x'7bff' AS TEXT))")
    with Store(path) as store:
        assert store.observations.recent() == ()


def test_a_deleted_file_is_made_again(path):
    with Store(path) as store:
        store.activity.add([ROW])
        path.unlink()
        assert store.activity.add([ROW]) == range(1, 2)
    assert sql(path, "SELECT count(*) FROM rigfit_activity") == [(1,)]


@pytest.mark.parametrize("obstacle", ["file for a folder", "folder for a file", "pipe", "read-only"])
def test_a_place_that_cannot_be_written_keeps_history_in_memory(path, obstacle):
    if obstacle == "file for a folder":
        path.parent.write_text("")
    elif obstacle == "folder for a file":
        path.mkdir(parents=True)
    elif obstacle == "pipe":
        path.parent.mkdir()
        os.mkfifo(path)
    else:
        if os.geteuid() == 0:
            pytest.skip("root may write to anything")
        filled(path)
        path.chmod(0o400)
    with Store(path) as store:
        store.activity.add([ROW])
        assert (total(store), store.path) == (1, None)
        assert f"The store {path} cannot be used" in store.problems[0]


@pytest.mark.parametrize("exists", [True, False])
def test_a_lock_costs_history_only_while_it_lasts(path, exists):
    path.parent.mkdir()
    if exists:
        filled(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as intruder:
        intruder.execute("BEGIN EXCLUSIVE")
        with Store(path, wait_seconds=0.01) as store:
            assert [store.activity.add([ROW]) for _ in range(2)] == [range(0)] * 2
            assert total(store) == exists
            intruder.execute("ROLLBACK")
            assert len(store.activity.add([ROW])) == 1
            assert len(store.problems) == 1
            assert "is locked" in store.problems[0]


def test_a_full_database_says_so_and_recovers(path):
    with closing(Database(path)) as database:

        def grow(db):
            return db.execute("INSERT INTO rigfit_captures VALUES (0, 1, zeroblob(1000000))").rowcount

        database.read(lambda db: db.execute("PRAGMA max_page_count = 20").fetchall(), None)
        assert database.write(grow, 0) == 0
        assert "full disk" in database.problems[0]
        database.read(lambda db: db.execute("PRAGMA max_page_count = 2000").fetchall(), None)
        assert database.write(grow, 0) == 1


def test_writes_that_the_kernel_refuses_are_dropped_until_it_takes_them_again(path):
    script = """
import resource
store = Store(path)
_, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard))
lost = store.activity.add([row] * 1000)
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
print(len(lost), len(store.activity.add([row] * 1000)), *store.problems)
"""
    with child(path, script) as process:
        output = process.communicate()[0]
    assert output.startswith("0 1000 The store")
    assert "free space" in output


def test_kill_9_in_the_middle_of_a_write_loses_only_that_write(path):
    # The last row stalls SQLite after it has spilled more than its cache of uncommitted pages into the log.
    script = """
class Stall:
    def __conform__(self, protocol):
        print(os.path.getsize(f"{path}-wal"), flush=True)
        sys.stdin.read()
store = Store(path)
store.activity.add([row] * 100)
store.activity.add([row] * 10_000 + [row._replace(model=Stall())])
"""
    with child(path, script) as process:
        assert int(process.stdout.readline()) > 1_000_000
        process.kill()
    with Store(path) as store:
        assert (total(store), store.activity.add([ROW]), store.problems) == (100, range(101, 102), ())
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_processes_that_start_together_on_a_corrupt_file_set_it_aside_once_and_lose_nothing(path):
    path.parent.mkdir()
    path.write_bytes(b"not a database " * 100)
    script = """
print(flush=True)
sys.stdin.read()
store = Store(path, wait_seconds=60)
print(*(number for _ in range(30) for number in store.activity.add([row] * 3)))
"""
    processes = [child(path, script) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    given = []
    for process in processes:
        with process:
            given += map(int, process.stdout.read().split())
    assert sorted(given) == list(range(1, 271))
    assert len(list(path.parent.glob("*.corrupt-*"))) == 1


def test_threads_share_one_store(path):
    with Store(path) as store, ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda _: (store.activity.add([ROW] * 2), store.activity.stats())[0], range(60))
        assert sorted(number for batch in batches for number in batch) == list(range(1, 121))
        assert store.problems == ()
    assert (store.activity.add([ROW]), total(store)) == (range(0), 0)


def test_llama_swaps_file_keeps_its_tables_and_lends_its_history(path):
    path.parent.mkdir()
    columns = (
        "ts_created, model_id, req_path, resp_content_type, resp_status_code, cache_tokens, draft_tokens,"
        " draft_acc_tokens, input_tokens, output_tokens, prompt_per_second, tokens_per_second, duration_ms, error_msg,"
        " metadata_json"
    )
    theirs = "SELECT sql FROM sqlite_master WHERE tbl_name NOT LIKE 'rigfit%' UNION ALL SELECT count(*) FROM activity"
    before = sql(
        path,
        "PRAGMA user_version = 7",
        "CREATE TABLE goose_db_version (id INTEGER PRIMARY KEY, version_id INTEGER)",
        f"CREATE TABLE activity (id INTEGER PRIMARY KEY AUTOINCREMENT, {columns})",
        "INSERT INTO activity VALUES (41, 60, 'old', '/v1/messages', 'text', 200, -1, 0, 0, 8, 9, 1, 2, 3, '', '')",
        theirs,
    )
    with Store(path) as store:
        (old,) = store.activity.page()["data"]
        assert (old["id"], old["model"], old["resp_status_code"], old["tokens"]["output_tokens"]) == (41, "old", 200, 9)
        assert store.activity.add([ROW], keep=1) == range(42, 43)
    assert (sql(path, theirs), sql(path, "PRAGMA user_version")) == (before, [(7,)])
