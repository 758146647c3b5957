"""A config's text with some of one model's flags changed. Trials run from such texts, so `--apply` writes what ran.

Each edit is read back, and one that does not mean what was intended gives way to a blunter one.
"""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from rigfit.config import Config, Entry, parse_config
from rigfit.engines.flags import Flag, FlagTable
from rigfit.engines.wrappers import unwrap
from rigfit.errors import ConfigError, RigfitError
from rigfit.tuning.command_text import appended, replaced
from rigfit.tuning.search import Changes

_PROPERTIES = re.compile(r"(?:[&!]\S+\s+)*")  # an anchor or a tag
_ALIAS = re.compile(r"""["']?\s*:\s*(\*[^\s,\]}]+)""")


@dataclass(frozen=True, slots=True)
class Edited:
    text: str
    config: Config


@dataclass(frozen=True, slots=True)
class Editor:
    original: Edited
    file: str
    model: str
    spellings: Callable[[str], Sequence[str]]

    def edit(self, changes: Changes) -> Edited:
        """Raises RigfitError for a change that cannot be written, such as removing a flag that a macro holds."""
        edited = self.original
        for flag, value in changes:
            edited = self._set(edited, flag, value)
        return edited

    def touches_only_its_model(self, edited: Edited) -> bool:
        """Others may share its text through an anchor."""
        before, after = self.original.config, edited.config
        return (
            replace(after, models={**after.models, self.model: before.models[self.model]}, secrets=before.secrets)
            == before
        )

    def _set(self, edited: Edited, flag: str, value: str | None) -> Edited:
        spellings = self.spellings(flag)
        table = FlagTable([Flag(flag, tuple(spellings))])

        def settings(entry: Entry) -> tuple[str | None, list[str]]:
            words = entry.wish.args if entry.wish else unwrap(entry.argv, {}).argv
            found = table.read(words)
            taken = {at for each in found.all(flag) for at in range(each.start, each.stop)}
            return found.value(flag), [word for at, word in enumerate(words) if at not in taken]

        entry = edited.config.models[self.model]
        present, others = settings(entry)
        if present == value:
            return edited
        edits = [lambda text: replaced(text, spellings, value)]
        edits += [lambda text: appended(text, flag, value)] if value is not None else []
        for text in _attempts(edited.text, entry, edits):
            with suppress(ConfigError):
                config = parse_config(text, self.file)
                if self.model in config.models and settings(config.models[self.model]) == (value, others):
                    return Edited(text, config)
        raise RigfitError(f"{flag} cannot be {'removed from' if value is None else 'set in'} this entry's own text.")


def _attempts(text: str, entry: Entry, edits: Sequence[Callable[[str], str]]) -> Iterator[str]:
    """The gentlest first: inside the value's own text, then the value written anew."""
    name = "args" if entry.wish else "cmd"
    model = _entry_node(text, entry.id)
    if model is None:
        return
    own = shlex.join(entry.wish.args) if entry.wish else entry.cmd
    key, node = next(((key, node) for key, node in model.value if key.value == name), (None, None))
    if key is None or node is None:
        at = model.value[0][0].start_mark
        gap = ", " if model.flow_style else "\n" + " " * at.column
        yield from (
            f"{text[: at.index]}{name}: {new}{gap}{text[at.index :]}" for edit in edits for new in _scalars(edit(own))
        )
        return
    start, end = _span(text, key, node)
    if isinstance(node, ScalarNode):
        own = node.value
        if not text.startswith("*", start):
            opening = text.find("\n", start) + 1 if node.style in ("|", ">") else start + bool(node.style)
            closing = end - (node.style in ("'", '"'))
            yield from (text[:opening] + edit(text[opening:closing]) + text[closing:] for edit in edits)
    elif not text.startswith("*", start):
        written = shlex.join(item.value for item in node.value if isinstance(item, ScalarNode))
        yield from (text[:start] + json.dumps(shlex.split(edit(written))) + text[end:] for edit in edits)
    yield from (text[:start] + new + text[end:] for edit in edits for new in _scalars(edit(own)))


def _scalars(value: str) -> list[str]:
    quoted = json.dumps(value, ensure_ascii=False)
    return [quoted] if re.search(r"[\n,#:]", value) else [value, quoted]


def _span(text: str, key: Node, node: Node) -> tuple[int, int]:
    """An alias's node is its anchor's, which lies elsewhere."""
    if node.start_mark.index < key.start_mark.index and (alias := _ALIAS.match(text, key.end_mark.index)):
        return alias.span(1)
    start, last = (
        node.start_mark.index,
        node.value[-1] if isinstance(node, SequenceNode) and not node.flow_style else node,
    )
    properties = _PROPERTIES.match(text, start)
    return properties.end() if properties else start, start + len(text[start : last.end_mark.index].rstrip())


def _entry_node(text: str, model: str) -> MappingNode | None:
    try:
        node = YAML(typ="safe", pure=True).compose(text)
    except YAMLError:
        return None
    for name in ("models", model):
        pairs = node.value if isinstance(node, MappingNode) else ()
        node = next((value for key, value in pairs if key.value == name), None)
    return node if isinstance(node, MappingNode) and node.value else None
