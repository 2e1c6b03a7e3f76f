"""Score options with a local LLM."""

from croq.scorers.llm.scorer import LLMScorer

__all__ = ["LLMScorer"]
