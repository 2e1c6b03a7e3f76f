"""Show a LangChain agent only the tools that it may need."""

from typing import TYPE_CHECKING, Any

from cpopt.lazy import lazy_exports
from croq.errors import require_extra

if TYPE_CHECKING:
    from croq_agents.middleware import ConformalToolMiddleware
    from croq_agents.router import ToolRouter

__all__ = ["ConformalToolMiddleware", "ToolRouter"]

_NEEDS = {"ConformalToolMiddleware": "langchain", "ToolRouter": "langchain_core"}
_find = lazy_exports(
    __name__, {"middleware": ["ConformalToolMiddleware"], "router": ["ToolRouter"]}
)


def __getattr__(name: str) -> Any:
    if name in _NEEDS:
        require_extra("agents", name, _NEEDS[name])
    return _find(name)
