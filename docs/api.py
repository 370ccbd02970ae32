"""Print api.md, generated from the docstrings and the command's help. Run by `make docs`."""

import inspect
from annotationlib import Format
from functools import cached_property

import click

import unsmear as us
from unsmear.cli.main import command

SECTIONS = {
    "Receiver": "equalize Result Segment Frame Model save_report",
    "Files": "read Capture open_source load",
    "Equalizers": "Equalizer LinearEqualizer VolterraEqualizer LREEqualizer FNMEqualizer TrellisEqualizer Detection",
    "Symbols and channel order": "Constellation OrderSelector FiniteNormalMixture",
    "Simulated links": "channels",
    "Plots": "plot",
    "Errors": "UnsmearError InputError NoLockError",
}
# Users do not instantiate these classes, so their constructors are omitted.
HIDDEN_CONSTRUCTORS = {"Result", "Segment", "Frame", "Model", "Capture", "Detection", "Equalizer"}
# Only the library calls these members, so they are omitted.
INTERNAL_MEMBERS = {
    "fit_training_set",
    "fit_with_payload",
    "from_state",
    "to_state",
    "compute_permutation",
    "find_codes",
}
INTERNAL_MEMBERS |= {"from_posterior", "Model.fit", "Model.detect_blocks", "Model.detect_on_copy"}


def format_signature(name, function):
    """Return the signature of `function` without annotations, since the docstring states the types."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = [item.replace(annotation=item.empty) for item in signature.parameters.values() if item.name != "self"]
    return f"{name}{inspect.Signature(parameters)}"


def format_members(cls):
    """Yield a list item for each documented method and property of `cls` that no public base class lists."""
    bases = [base for base in cls.__mro__[1:] if base is us.Equalizer or base.__name__ in us.channels.__all__]
    for name in dir(cls):
        if (
            name.startswith("_")
            or {name, f"{cls.__name__}.{name}"} & INTERNAL_MEMBERS
            or any(hasattr(base, name) for base in bases)
        ):
            continue
        member = getattr(cls, name)
        is_property = isinstance(member, property | cached_property)
        if (is_property or inspect.isfunction(member) or inspect.ismethod(member)) and (
            docstring := inspect.getdoc(member)
        ):
            is_class_level = isinstance(inspect.getattr_static(cls, name), classmethod | staticmethod)
            usage = (
                name if is_property else format_signature(f"{cls.__name__}.{name}" if is_class_level else name, member)
            )
            yield f"- `{usage}`: {' '.join(docstring.split())}"


def format_entry(name, value):
    """Yield the Markdown paragraphs for the module, class or function `value`."""
    if inspect.ismodule(value):
        yield inspect.getdoc(value)
        for member_name in value.__all__:
            yield from format_entry(f"{name}.{member_name}", getattr(value, member_name))
        return
    yield f"### `{name}`"
    is_class = inspect.isclass(value)
    if not (
        is_class
        and (value.__name__ in HIDDEN_CONSTRUCTORS or issubclass(value, Exception) or inspect.isabstract(value))
    ):
        yield f"`{format_signature(name, value)}`"
    yield inspect.getdoc(value)
    if is_class and (member_list := "\n".join(format_members(value))):
        yield member_list


def render_page():
    """Return the text of api.md."""
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(us.__all__)
    parts = ["# API reference", "`make docs` writes this page from the docstrings. `us` is `import unsmear as us`."]
    for title, names in SECTIONS.items():
        parts += [
            f"## {title}",
            *(part for name in names.split() for part in format_entry(f"us.{name}", getattr(us, name))),
        ]
    parts += ["## The command"]
    for name, subcommand in command.commands.items():
        if subcommand.hidden:
            continue
        context = click.Context(subcommand, info_name=f"unsmear {name}", terminal_width=118, **command.context_settings)
        parts += [f"### `unsmear {name}`", f"```text\n{subcommand.get_help(context)}\n```"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(render_page(), end="")
