"""Records made by hand, for the tests of the report."""

from latentbench.records import Record


def row(task, model, *, first_seed=0, **fields):
    """A record for each seed. A list is a metric's value by seed, and None there is a failure."""
    columns = {name: fields.pop(name) for name in list(fields) if isinstance(fields[name], list)}
    by_seed = list(zip(*columns.values(), strict=True))
    made = []
    for seed, values in enumerate(by_seed, first_seed):
        outcome = {"status": "ok", "scores": dict(zip(columns, values, strict=True))}
        if None in values:
            outcome = {"status": "failed", "reason": "it diverged"}
        usual = {"seeds": len(by_seed), "budget": "full", "role": "model", "fingerprint": model}
        about = usual | {"data_fingerprint": f"data {seed}"} | outcome | fields
        made.append(Record(task=task, model=model, seed=seed, **about))
    return made
