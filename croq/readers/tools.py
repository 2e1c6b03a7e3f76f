"""Read a catalogue: a mapping, a table, an OpenAI tool list, an MCP listing or LangChain tools."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from croq.catalogue import Catalogue, Tool, words_of
from croq.errors import CroqError, excerpt, require_extra
from croq.limits import check_limit, check_row
from croq.readers.columns import TOOLS, find_layout
from croq.readers.records import json_values
from croq.readers.rows import literal
from croq.readers.sources import JSON_SUFFIXES, file_text, load_table
from croq.readers.table import cell_text

# Keys under which a request body, a JSON-RPC reply or an MCP result holds its tools.
_WRAPPERS = ("tools", "functions", "result")
MAX_SCHEMA_DEPTH = 4


class _Pairs(dict[str, Any]):
    """A JSON object that remembers a repeated key, which a dict would drop unseen."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def read_catalogue(source: Any) -> Catalogue:
    """Read tools from a file, a data frame, a mapping of name to description, or a list."""
    if isinstance(source, Catalogue):
        return source
    is_path = isinstance(source, str | os.PathLike)
    name = str(source) if is_path else "The catalogue"
    if is_path and name.lower().endswith(JSON_SUFFIXES) and Path(name).is_file():
        values, places = json_values(file_text(Path(name)), name, object_pairs_hook=_Pairs)
        is_whole = len(values) == 1 and not _is_tool(values[0])
        entries = list(_entries(values[0], name) if is_whole else zip(values, places, strict=True))
    elif is_path or hasattr(source, "notna"):
        table = load_table(source, TOOLS)
        entries = list(zip(table.rows, table.places, strict=True))
    else:
        entries = list(_entries([source] if _is_tool(source) else source, name))
    if not entries:
        raise CroqError(f"{name} has no tools. Add some, each with a name and a description.")
    check_limit("options", len(entries), name)
    return Catalogue([_tool(*entry) for entry in entries], [place for _, place in entries])


def langchain_definition(tool: Any) -> dict[str, Any]:
    """Return a tool, a function or a schema as LangChain shows it to a model."""
    require_extra("agents", "A function as a tool", "langchain_core")
    from langchain_core import tools
    from langchain_core.utils.function_calling import convert_to_openai_tool

    # `create_agent` takes a function's whole docstring, where the converter would parse it.
    is_function = callable(tool) and not isinstance(tool, type | tools.BaseTool)
    return convert_to_openai_tool(tools.tool(tool) if is_function else tool)


def _plain(value: Any) -> Any:
    """Unpack our own tools, LangChain's, and the pydantic objects that MCP clients return."""
    if isinstance(value, Tool):
        return asdict(value)
    if callable(value) or hasattr(value, "tool_call_schema"):
        return langchain_definition(value)
    return value.model_dump() if hasattr(value, "model_dump") else value


def _is_tool(value: Any) -> bool:
    if not isinstance(value, Mapping) or any(isinstance(value.get(key), list) for key in _WRAPPERS):
        return False
    return value.get("type") == "function" or value.keys() >= {"name", "description"}


def _entries(listing: Any, name: str) -> Iterator[tuple[Any, str]]:
    """Yield each tool's record and its place."""
    listing = _plain(listing)
    if not isinstance(listing, Iterable) or isinstance(listing, str):
        raise CroqError(f"{name} is {excerpt(listing)}. Use a list of tools, or a mapping.")
    records: Iterable[Any] = listing
    if isinstance(listing, Mapping):
        if listing.get("nextCursor") or listing.get("next_cursor"):
            raise CroqError(f"{name} is one page of a longer listing. Join every page's tools.")
        for inner in map(listing.get, _WRAPPERS):
            if isinstance(inner, list) or (isinstance(inner, Mapping) and not _describes(inner)):
                yield from _entries(inner, name)
                return
        if "jsonrpc" in listing:
            raise CroqError(f"{name} is a reply that lists no tools. Use that of tools/list.")
        pairs = getattr(listing, "pairs", listing.items())
        records = [_named(key, value, name) for key, value in pairs]
    for number, record in enumerate(records, 1):
        yield record, f"{name}, tool {number}"


def _describes(value: Mapping[str, Any]) -> bool:
    """Tell one tool's fields from a mapping of tools, or of something else."""
    return not value or bool(value.keys() & {"description", "parameters", "inputSchema"})


def _named(key: Any, value: Any, name: str) -> dict[str, Any]:
    if isinstance(value := _plain(value), Mapping) and _describes(value):
        return {**value, "name": key}
    if value is None or isinstance(value, str):
        return {"name": key, "description": value}
    raise CroqError(
        f"{name} maps {excerpt(key)} to {excerpt(value)}, which is no description. Use one "
        "mapping of names to descriptions, or one list of tools."
    )


def _tool(record: Any, place: str) -> Tool:
    record = {"name": record} if isinstance(record, str) else _plain(record)
    if not isinstance(record, Mapping):
        raise CroqError(f"{place}: {excerpt(record)} is not a tool. Give a name and a description.")
    check_row(record, place)
    if isinstance(record.get("function"), Mapping):
        record = record["function"]
    fields = {role: record[key] for role, key in find_layout(record, TOOLS, place).fields.items()}
    name, description = fields.get("name"), fields.get("description")
    if not cell_text(name):
        raise CroqError(f"{place}: the tool has no name. Give it one, or remove it.")
    for value in (name, description):
        if isinstance(value, Mapping | list):
            raise CroqError(f"{place}: expected text, but found {excerpt(value)}. Flatten it.")
    schema = literal(fields.get("parameters"))
    parameters = "; ".join(_parameters(schema, schema, ()))
    return Tool(cell_text(name), _one_line(description), parameters)


def _one_line(value: Any) -> str:
    return " ".join(cell_text(value).split())


def _parameters(schema: Any, root: Any, above: tuple[int, ...]) -> Iterator[str]:
    """Yield a phrase for each parameter, sorted so that the order of keys changes nothing."""
    if id(schema) in above or len(above) == MAX_SCHEMA_DEPTH:
        return
    above = (*above, id(schema))
    if isinstance(schema, list):
        yield from (phrase for own in schema for phrase in _parameters(own, root, above))
    elif not isinstance(schema, Mapping):
        yield from filter(None, [_one_line(schema)])
    elif isinstance(schema.get("name"), str) and "description" in schema:
        yield from _parameters({schema["name"]: schema}, root, above)
    else:
        named = schema.get("properties", {} if isinstance(schema.get("type"), str) else schema)
        for name in sorted(named, key=str) if isinstance(named, Mapping) else ():
            own = named[name] if isinstance(named[name], Mapping) else {"description": named[name]}
            forms = _forms(own, root)
            said = next(filter(None, (_one_line(form.get("description")) for form in forms)), "")
            enums = [form["enum"] for form in forms if isinstance(form.get("enum"), list)]
            allowed = ", ".join(_one_line(value) for values in enums for value in values)
            yield ": ".join(filter(None, [words_of(str(name)), said, allowed]))
            for form in forms:
                yield from _parameters(form, root, above) if "properties" in form else ()


def _forms(parameter: Mapping[str, Any], root: Any) -> list[Mapping[str, Any]]:
    """Return a parameter's schema, and those of its items, its alternatives and its references."""
    definitions = (
        root.get("$defs") or root.get("definitions") if isinstance(root, Mapping) else None
    )
    forms = [parameter]
    for form in forms:
        inner = [form.get("items")]
        if isinstance(definitions, Mapping):
            inner.append(definitions.get(str(form.get("$ref")).rpartition("/")[2]))
        for key in ("anyOf", "oneOf", "allOf"):
            inner += form[key] if isinstance(form.get(key), list) else []
        forms += [
            own for own in inner if isinstance(own, Mapping) and not any(own is f for f in forms)
        ]
    return forms
