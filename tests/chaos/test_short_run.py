import subprocess

from tests.chaos.faults import Faults, on_a_small_disk
from tests.chaos.run import run
from tests.support.outside import missing, program


def test_every_request_ends_well_and_nothing_leaks_while_everything_fails(tmp_path):
    program("unshare")
    if subprocess.run([*on_a_small_disk(tmp_path), "true"]).returncode:
        missing("this user may not make a mount namespace")
    report = run(tmp_path, 4000, seed=1)
    assert report.endings.total() == 4000
    assert report.endings["right"] > 3000
    assert set(report.faults) == set(Faults.KINDS)
