import enum
import json

import pandas as pd
import pydantic
import pytest

from croq import CroqError, Question, Request, Tool, read_catalogue, read_requests

SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["C", "F"]},
        "cityName": {"type": "string", "description": "Where"},
    },
}
WEATHER = {"name": "get_weather", "description": "The\n forecast"}
MAIL = {"name": "send, mail", "description": "None"}
EXPECTED = (
    Tool("get_weather", "The forecast", "city Name: Where; unit: C, F"),
    Tool("send, mail", "None"),
)
OPENAI = [{"type": "function", "function": own} for own in (WEATHER | {"parameters": SCHEMA}, MAIL)]
MCP = [WEATHER | {"inputSchema": SCHEMA, "title": "W"}, MAIL | {"inputSchema": {"type": "object"}}]


@pytest.mark.parametrize(
    "listing",
    [
        OPENAI,
        {"model": "gpt", "tools": OPENAI},
        [own["function"] | {"type": "function"} for own in OPENAI],
        [WEATHER | {"input_schema": SCHEMA}, MAIL],
        MCP,
        {"tools": MCP},
        {"version": "1", "tools": {own["name"]: own for own in MCP}},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": MCP}},
        {
            "get_weather": {"description": "The forecast", "parameters": SCHEMA},
            "send, mail": "None",
        },
    ],
)
def test_every_kind_of_listing_gives_the_same_tools(listing, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(listing))
    assert (
        read_catalogue(listing).tools == read_catalogue(tmp_path / "tools.json").tools == EXPECTED
    )


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"])
def test_tables(suffix, tmp_path):
    rows = [["get_weather", "The forecast", json.dumps(SCHEMA)], ["send, mail", "None", ""]]
    frame = pd.DataFrame(rows, columns=["Tool Name", "DESCRIPTION", "Parameters"])
    path = tmp_path / f"tools{suffix}"
    match suffix:
        case ".xlsx":
            frame.to_excel(path, index=False, startrow=2)
        case ".jsonl":
            frame.to_json(path, orient="records", lines=True)
        case ".parquet":
            frame.to_parquet(path)
        case _:
            path.write_text(
                "Tool\n\n" + frame.to_csv(index=False, sep=";" if suffix == ".csv" else "\t")
            )
    assert read_catalogue(path).tools == read_catalogue(frame).tools == EXPECTED


def test_the_objects_of_an_mcp_client():
    result = pydantic.create_model("Result", tools=list[dict], nextCursor=(str | None, None))
    assert read_catalogue(result(tools=MCP)).tools == EXPECTED
    with pytest.raises(CroqError, match="one page of a longer listing"):
        read_catalogue(result(tools=MCP, nextCursor="2"))


def test_tools_named_like_keys_are_tools():
    assert read_catalogue({"tools": "List tools", "result": "Get it"}).names == ("tools", "result")


@pytest.mark.parametrize(
    ("name", "text", "places"),
    [
        ("a.json", '{"x": "one", "y": "two", "x": "three"}', r"tool 1 and .*tool 3"),
        (
            "a.json",
            '[{"name": "x"}, {"type": "function", "function": {"name": "x"}}]',
            "tool 1 and .*tool 2",
        ),
        ("a.csv", "name,description\nx,one\n\nx,two\n", "row 2 and .*row 4"),
    ],
)
def test_two_tools_with_one_name_are_both_named(name, text, places, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(CroqError, match=f"Two tools are named 'x': .*{places}"):
        read_catalogue(tmp_path / name)


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ([], "has no tools"),
        ([{"type": "web_search"}], "tool 1: the tool has no name"),
        (3, "Use a list"),
        ([3], "not a tool"),
        ({"jsonrpc": "2.0", "id": 1, "error": {"code": 1}}, "lists no tools"),
        ({"github": {"tools": MCP}, "slack": {"tools": MCP}}, "maps 'github' to"),
        ({"a": print}, "no description"),
    ],
)
def test_bad_catalogues(listing, message):
    with pytest.raises(CroqError, match=message):
        read_catalogue(listing)


def test_a_real_mcp_server(public_data):
    tools = read_catalogue(public_data / "mcp_github/tools.json")
    assert len(tools) == 117 and sum(bool(tool.parameters) for tool in tools) > 110


@pytest.mark.parametrize(
    ("cell", "tools"),
    [
        ("Get Weather", ("get_weather",)),
        ("send, mail", ("send, mail",)),
        ("get_weather | send, mail", ("get_weather", "send, mail")),
        ('["get_weather", "send, mail"]', ("get_weather", "send, mail")),
        ("get_weather;", ("get_weather",)),
        ([], ()),
        ("[]", ()),
        ("None", ()),
        ("none of these", ()),
        ("", None),
        (None, None),
    ],
)
def test_answers_name_tools(cell, tools):
    assert read_requests([{"Query": "hi", "Tool": cell}], MCP) == [Request("hi", tools)]


def test_requests_in_python():
    expected = [Request("hi", "get_weather")]
    for rows in ([("hi", "get_weather")], expected, [Question("hi", ["x", "get_weather"], 1)]):
        assert read_requests(rows, MCP) == expected
    assert read_requests([("hi", "none")], ["none", "x"]) == [Request("hi", "none")]


def test_a_title_is_no_header_and_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text("Requests\nrequest;tool\nrain, or not?;get_weather\n")
    (tmp_path / "b.csv").write_text("Request\nrain, or not?\n")
    (tmp_path / "c.csv").write_text("```csv\nRequest\nrain, or not?\n```\n")
    assert read_requests(tmp_path / "c.csv", MCP) == [Request("rain, or not?")]
    assert read_requests(tmp_path / "a.csv", MCP) == [Request("rain, or not?", "get_weather")]
    assert read_requests(tmp_path / "b.csv", MCP) == [Request("rain, or not?")]


def test_unknown_and_ambiguous_names():
    with pytest.raises(CroqError, match=r"row 1: 'get_wether' is not among.*mean 'get_weather'"):
        read_requests([("hi", "get_wether")], MCP)
    with pytest.raises(CroqError, match="could be 'Search' or 'search'"):
        read_requests([("hi", "SEARCH")], ["search", "Search"])


def test_the_schemas_that_pydantic_writes():
    class Node(pydantic.BaseModel):
        unit: enum.Enum("Unit", {"C": "C", "F": "F"}) | None = pydantic.Field(description="Scale")
        children: list["Node"]

    schema = pydantic.create_model("Call", tree=Node).model_json_schema()
    (tool,) = read_catalogue({"type": "function", "function": {"name": "x", "parameters": schema}})
    assert tool.parameters == "tree; children; unit: Scale: C, F"
