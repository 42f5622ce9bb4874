"""The text of `latentbench list`."""

import textwrap

from latentbench import registry, settings


def describe() -> str:
    lines = ["Tasks"]
    for name, build in registry.tasks().items():
        task = build()
        marks = [f"suite {task.suite}"] * bool(task.suite) + ["quick"] * task.quick
        lines += _entry(name, marks, type(task))
        lines += _details("variants: ", list(task.variants))
    lines += ["", "Models"]
    for name, entry in sorted(registry.models().items(), key=lambda item: item[1].role != "model"):
        lines += _entry(name, [entry.role] * (entry.role != "model"), entry.build)
        defaults = settings.defaults(entry).items()
        lines += _details("", [f"{key}={settings.spell(value)}" for key, value in defaults])
    return "\n".join(lines)


def _entry(name: str, marks: list[str], cls: type) -> list[str]:
    summary = (cls.__doc__ or "").strip().partition("\n")[0]
    # A dataclass with no docstring is given its signature as one.
    summary = "" if summary.startswith(f"{cls.__name__}(") else summary
    return [f"  {name}" + (f" ({', '.join(marks)})" if marks else ""), *_details("", [summary])]


def _details(label: str, items: list[str]) -> list[str]:
    text = label + "  ".join(items) if items else ""
    return [" " * 6 + line for line in textwrap.wrap(text, 90, break_on_hyphens=False)]
