"""docs/findings.md lists every code in the source, and no other."""

import ast
import re

from tests.support.outside import ROOT

MAKERS = {"Finding", "error", "warning", "note", "warn", "Pitfall"}
CODE = re.compile(r"[a-z0-9]+(-[a-z0-9]+)+")


def codes_in(tree):
    """The first argument of whatever makes a Finding, whatever is assigned to `code`, and config's table."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", None)) in MAKERS:
            yield from node.args[:1]
        elif isinstance(node, ast.Assign) and "code" in ast.unparse(node.targets[0]).strip("()").split(", "):
            yield node.value
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_PITFALLS":
            yield from (row.elts[0] for row in node.value.elts)


def codes_in_source():
    sources = [path.read_text() for path in (ROOT / "src" / "rigfit").rglob("*.py") if "gateway" not in path.parts]
    return {
        node.value
        for source in sources
        for expression in codes_in(ast.parse(source))
        for node in ast.walk(expression)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and CODE.fullmatch(node.value)
    }


def test_the_page_and_the_source_have_the_same_codes():
    listed = re.findall(r"^\| `([a-z0-9-]+)` \|", (ROOT / "docs" / "findings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(codes_in_source())
