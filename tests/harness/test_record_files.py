import dataclasses
import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from harness_tools import fits, in_empty_folder, run  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

from latentbench import collecting, files, records
from latentbench.errors import UsageError

FORMAT_1 = Path(__file__).with_name("record-format-1.json")
FIRST = Path("results/full/toy/guess/seed-0.json")


def test_the_first_format_still_opens_and_survives_a_rewrite():
    record = records.read(FORMAT_1)
    assert (record.task, record.model, record.status) == ("kink", "persistence", "ok")
    assert record.scores["rmse"] == pytest.approx(2.13383)
    records.write(Path("copy.json"), record)
    assert records.read(Path("copy.json")) == record


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[1, 2]",
        lambda text: text.replace('"status": "ok"', '"status": "fine"'),
        lambda text: text.replace('"seed": 0,', ""),
        lambda text: text.replace('"error":0.25', '"error":NaN'),
    ],
)
def test_a_damaged_file_is_named_skipped_and_fitted_again(damage, capsys):
    run()
    FIRST.write_text(damage(FIRST.read_text()))
    assert [record.seed for record in records.read_folder("results")] == [1, 2]
    assert str(FIRST) in capsys.readouterr().err
    run()
    assert fits() == [0, 1, 2, 0]


def test_a_newer_format_is_refused_by_name_and_left_alone():
    run()
    newer = json.dumps({"latentbench_record": records.FORMAT + 1})
    FIRST.write_text(newer)
    for use in (run, lambda: records.read_folder("results")):
        with pytest.raises(UsageError, match=r"seed-0\.json has record format 2"):
            use()
    assert FIRST.read_text() == newer


def test_a_full_disk_keeps_the_old_record_and_leaves_no_part(monkeypatch):
    [record] = run(seeds=1)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        records.write(FIRST, dataclasses.replace(record, reason="new"))
    with pytest.raises(UsageError, match="No space left"):
        run(seeds=1, set="guess.value=2", jobs=1)
    assert [path for path in Path("results").rglob("*") if path.is_file()] == [FIRST]
    assert records.read(FIRST) == record


def test_a_folder_that_cannot_be_written_is_refused_before_any_fit():
    Path("file").touch()
    with pytest.raises(UsageError, match="cannot write file/results"):
        run(results="file/results")
    assert fits() == []


def test_the_published_part_of_a_folder_is_not_the_users():
    run(seeds=1)
    shutil.copytree("results/full", "results/published/full")
    assert len(records.read_folder("results")) == 1
    assert len(records.read_folder("results/published")) == 1


def test_the_default_sources_leave_out_quick_records():
    run(quick=True)
    run(seeds=1)
    sources = collecting.collect([])
    assert list(sources) == ["published", "results"]
    assert [record.budget for record in sources["results"]] == ["full"]


@given(st.text(max_size=300) | st.sampled_from(["..", "a/../b", "A", ""]))
def test_any_name_is_one_safe_file_name(name):
    safe = files.safe_name(name)
    assert Path(safe).name == safe and "." not in safe and 0 < len(safe) < 100
    assert name.swapcase() == name or files.safe_name(name.swapcase()).lower() != safe.lower()
