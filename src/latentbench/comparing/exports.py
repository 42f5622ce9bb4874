"""The split and the predictions as tables with no padding, by sequence id and step."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from latentbench.comparing.splitting import Stretches
from latentbench.contract import Latents
from latentbench.scoring import Outcomes, Windows


def split(ids: Sequence[str], parts: Mapping[str, Stretches]) -> pd.DataFrame:
    table = pd.concat(pd.DataFrame(vars(each)).assign(part=part) for part, each in parts.items())
    table = table.sort_values(["sequence", "start"])[["sequence", "part", "start", "stop"]]
    return _with_ids(table, ids)


def forecasts(
    ids: Sequence[str], channels: Sequence[str], windows: Windows, outcomes: Outcomes
) -> pd.DataFrame:
    """For windows that count the recording's own sequences and steps."""
    w, ahead, channel = np.indices(outcomes.mean.shape).reshape(3, -1)
    columns = {
        "sequence": windows.sequence[w],
        "origin": windows.start[w],
        "step": windows.start[w] + ahead,
        "channel": pd.Index(channels)[channel],
        **{name: getattr(outcomes, name).ravel() for name in ("observed", "mean", "sd")},
    }
    return _with_ids(pd.DataFrame(columns), ids)


def latents(
    ids: Sequence[str], parts: Mapping[str, Stretches], smoothed: Mapping[str, Latents]
) -> pd.DataFrame:
    tables = []
    for part, each in parts.items():
        mean, cov = smoothed[part].mean, smoothed[part].cov
        row, step = np.nonzero(np.arange(mean.shape[1]) < each.lengths[:, None])
        moments = {"mean": mean[row, step], "sd": np.sqrt(np.einsum("nkk->nk", cov[row, step]))}
        columns = {"sequence": each.sequence[row], "step": each.start[row] + step, "part": part}
        for name, values in moments.items():
            columns |= {f"{name}_{k + 1}": column for k, column in enumerate(values.T)}
        tables.append(pd.DataFrame(columns))
    return _with_ids(pd.concat(tables).sort_values(["sequence", "step"]), ids)


def as_file(name: str, table: pd.DataFrame) -> dict[str, bytes]:
    """For `Scores.files`. Parquet keeps ids as text and numbers exact."""
    buffer = io.BytesIO()
    table.to_parquet(buffer, index=False)
    return {f"{name}.parquet": buffer.getvalue()}


def _with_ids(table: pd.DataFrame, ids: Sequence[str]) -> pd.DataFrame:
    return table.assign(sequence=pd.Index(ids)[table["sequence"]])
