"""The demo's back-office app, as 60 LangChain tools that do nothing, and requests for them."""

from langchain_core.tools import StructuredTool

from croq import example


def run(details: str = "") -> str:
    return "Done."


TOOLS = [
    StructuredTool.from_function(run, name=name, description=description)
    for name, description in example.tools().items()
]
REQUESTS = [(row["request"], row["tool"]) for row in example.files_to_try()["requests.csv"]]
