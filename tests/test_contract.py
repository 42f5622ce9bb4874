"""One contract, kept by every registered model."""

import pytest

from latentbench import checking, registry

#: What does not apply to the floors that ignore inputs, and to a ceiling that holds functions.
EXCUSED = {"pca": {"skipped"}, "persistence": {"skipped"}, "oracle": {"note"}}


@pytest.mark.parametrize("model", registry.models())
def test_every_model_keeps_the_contract(model):
    allowed = {"ok", *EXCUSED.get(model, ())}
    findings = checking.check(model)
    assert {"missing values", "repeatability", "padding", "inputs"} <= {f.name for f in findings}
    assert [str(finding) for finding in findings if finding.status not in allowed] == []
