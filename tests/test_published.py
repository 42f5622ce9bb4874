"""What ships agrees with itself: the settings, the records, and the report of them."""

from pathlib import Path

import pytest

from latentbench import records, registry, settings
from latentbench.report import write_report

COMMITTED = Path(__file__).parent.parent / "reports" / "published"


@pytest.fixture(scope="module")
def shipped():
    return records.read_folder(records.published_folder())


def test_every_row_has_three_seeds_on_every_task(shipped):
    full = {(r.task, r.model, r.seed) for r in shipped if r.budget == "full"}
    assert full == {
        (name, row, seed)
        for name, task in registry.tasks().items()
        for row in (*registry.models(), *task.variants)
        for seed in range(3)
    }


def test_only_an_oracle_with_no_true_system_lacks_scores(shipped):
    for record in (r for r in shipped if r.status != "ok"):
        assert (record.model, record.status) == ("oracle", "not-applicable") and record.reason


def test_the_papers_models_ran_with_the_shipped_settings(shipped, tmp_path):
    for record in (r for r in shipped if r.role == "model"):
        row = settings.parse_row(record.model)
        choice = settings.tuned_choice(row, record.task, tmp_path)
        model = row.build(registry.tasks()[record.task](), choice)
        assert record.tuned and record.settings == records.plain(settings.of(model))


def test_the_committed_tables_are_those_of_the_records(shipped, tmp_path):
    fresh = write_report({"published": shipped}, tmp_path / "published").parent

    def texts(folder):
        paths = [folder / ".files", folder / "claims.csv", *folder.glob("tables/*")]
        return {path.name: path.read_text(encoding="utf-8") for path in paths}

    assert texts(fresh) == texts(COMMITTED)
