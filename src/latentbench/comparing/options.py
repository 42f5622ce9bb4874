"""The options of `compare` beyond those of reading and of `run`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from latentbench.data.recordings.options import split
from latentbench.errors import UsageError

MAX_LATENT_DIM = 64


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """What to ask of the models, and on which data.

    Attributes:
        horizon: The steps to forecast. By default 20, or fewer if the test data is short.
        context: The most steps that a forecast is given.
        latent_dim: The latent size, or several to choose among on validation data.
        split: The shares for training, validation and testing.
        split_by: Cut each sequence in time, or hold whole sequences out. By default the latter
            where there are ten or more.
        test: The ids of the sequences to test on.
        budget: The share of each model's full training to spend.
        name: The name of the task in the records and the report.
    """

    horizon: int | None = None
    context: int = 100
    latent_dim: Sequence[str] = ()
    split: str = "0.6,0.2,0.2"
    split_by: Literal["time", "sequence"] | None = None
    test: Sequence[str] = ()
    budget: float = 0.4
    name: str | None = None

    def __post_init__(self) -> None:
        for name in ("horizon", "context", "budget"):
            if (value := getattr(self, name)) is not None and not 0 < value < float("inf"):
                raise UsageError(f"--{name} must be positive, not {value}")
        if split(self.test) and self.split_by == "time":
            raise UsageError("--test names whole sequences, so it cannot go with --split-by time")

    @property
    def latent_dims(self) -> list[int]:
        sizes = split(self.latent_dim)
        if not all(size.isdecimal() and 1 <= int(size) <= MAX_LATENT_DIM for size in sizes):
            raise UsageError(
                f"--latent-dim takes whole numbers from 1 to {MAX_LATENT_DIM}, not {sizes}"
            )
        return sorted(set(map(int, sizes)))

    @property
    def shares(self) -> tuple[float, float, float]:
        try:
            train, validation, test = map(float, split(self.split))
            total = train + validation + test
            sums_up = min(abs(total - 1), abs(total - 100)) < 0.02
            if sums_up and train > 0 and validation >= 0 and test > 0:
                return train / total, validation / total, test / total
        except ValueError:
            pass
        raise UsageError(
            "--split takes three shares that sum to 1, such as 0.6,0.2,0.2, of which only the "
            f"second may be 0; not {self.split}"
        )
