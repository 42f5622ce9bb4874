"""One contract, kept by every registered model."""

import pytest

from latentbench import checking, registry

#: The floors that promise neither to forecast from inputs nor both to smooth and to forecast.
PARTIAL = {"pca", "persistence"}


@pytest.mark.parametrize("model", registry.models())
def test_every_model_keeps_the_contract(model):
    allowed = {"ok", "skipped"} if model in PARTIAL else {"ok"}
    findings = checking.check(model)
    assert {"missing values", "repeatability", "padding", "inputs"} <= {f.name for f in findings}
    assert [str(finding) for finding in findings if finding.status not in allowed] == []
