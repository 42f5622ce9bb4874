import dataclasses
from pathlib import Path
from typing import Literal

import pytest
from harness_tools import TOY, in_empty_folder, run  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

from latentbench import registry, settings
from latentbench.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Typed:
    count: int = 1
    rate: float = 0.1
    flag: bool = False
    label: str = "a"
    sizes: tuple[int, ...] = ()
    kind: Literal["none", "em", 2] = "em"
    limit: float | None = None


ENTRY = registry.ModelEntry("typed", Typed, "model")


@pytest.fixture
def typed(monkeypatch):
    monkeypatch.setitem(registry.MODELS, "typed", ENTRY)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("count", "1e3", 1000),
        ("rate", "2", 2.0),
        ("flag", "True", True),
        ("label", "12", "12"),
        ("sizes", "8", (8,)),
        ("sizes", "8,16", (8, 16)),
        ("kind", "none", "none"),
        ("kind", "2", 2),
        ("limit", "none", None),
    ],
)
def test_values_take_their_settings_type(key, text, value):
    assert repr(settings.typed(ENTRY, {key: text})[key]) == repr(value)


@pytest.mark.parametrize(
    "text", ["count=1.5", "count=true", "rate=nan", "flag=2", "kind=x", "sizes=1.5", "limit=low"]
)
def test_a_value_of_the_wrong_type_is_refused(typed, text):
    with pytest.raises(UsageError, match=f"typed.{text.split('=')[0]} takes"):
        settings.parse_row(f"typed[{text}]")


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "count": st.integers(),
            "rate": st.floats(allow_nan=False),
            "flag": st.booleans(),
            "label": st.text() | st.sampled_from(["a,count=2", "none", "1", '"q"', "[x]"]),
            "sizes": st.lists(st.integers(0, 99), max_size=3).map(tuple),
            "limit": st.none() | st.floats(0, 1),
        },
    )
)
def test_a_variants_name_gives_back_its_settings(variant):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.MODELS, "typed", ENTRY)
        assert settings.parse_row(settings.Row(ENTRY, variant).name).variant == variant


def test_spelling_and_order_do_not_change_a_name(typed):
    row = settings.parse_row("typed[ sizes=(8, 8), rate=1e-2 ,count=3.0]")
    assert row.name == "typed[count=3,rate=0.01,sizes=(8,8)]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "gess"}, "unknown model 'gess'; nearest: guess"),
        ({"tasks": "toi"}, "unknown task 'toi'; nearest: toy"),
        ({"set": "guess.valeu=1"}, "unknown guess setting 'valeu'; nearest: value"),
        ({"set": "value=1"}, "MODEL.KEY=VALUE"),
        ({"suite": "vctd"}, "unknown suite 'vctd'; nearest: vcdt"),
        ({"seeds": 0}, "--seeds must be positive"),
    ],
)
def test_a_mistake_is_named_before_any_fit(options, message):
    with pytest.raises(UsageError, match=message):
        run(**options)
    assert not list(Path().iterdir())


def test_set_replaces_a_row_and_several_values_sweep():
    found = run(set=["guess.value=2", "guess.value=3"], seeds=1)
    assert {r.model: r.settings["value"] for r in found} == {
        "guess[value=2]": 2,
        "guess[value=3]": 3,
    }


def test_precedence_is_defaults_tuned_protocol_variant():
    def used(model, protocol=None):
        with registry.plugins([TOY]):
            task = registry.tasks()["toy"]()
            task.protocol = {"guess": protocol or {}}
            [record] = run(model, [("toy", task)], seeds=1)
        return record.settings["value"], record.tuned

    assert used("guess") == (1, False)
    Path("settings").mkdir()
    Path("settings/toy.toml").write_text(
        '[guess.settings]\nvalue = 2\n["guess[trouble=die]".settings]\nvalue = 5\n'
    )
    assert used("guess") == (2, True)
    assert used("guess[trouble=nan]") == (2, True)
    assert used("guess[trouble=die]") == (5, True)
    assert used("guess", {"value": 3}) == (3, True)
    assert used("guess[value=4]", {"value": 3}) == (4, True)


def test_a_tuned_setting_that_no_longer_exists_names_its_file():
    Path("settings").mkdir()
    Path("settings/toy.toml").write_text("[guess.settings]\nvalu = 2\n")
    with pytest.raises(UsageError, match=r"toy\.toml: unknown guess setting"):
        run()
