"""The variables that well-known services read their keys from, and the hosts of those services."""

import functools

from .secrets import Scope, read_scope

_GEMINI = {"hosts": ["generativelanguage.googleapis.com"], "query": True}
_GITHUB = {"hosts": ["api.github.com", "github.com", "raw.githubusercontent.com"]}
_HUGGING_FACE = {"hosts": ["huggingface.co", "router.huggingface.co", "api-inference.huggingface.co"]}
_COHERE = {"hosts": ["api.cohere.com", "api.cohere.ai"]}
_LANGSMITH = {"hosts": ["api.smith.langchain.com", "eu.api.smith.langchain.com"]}

_SCOPES: dict[str, object] = {
    "ANTHROPIC_API_KEY": "api.anthropic.com",
    "CEREBRAS_API_KEY": "api.cerebras.ai",
    "CO_API_KEY": _COHERE,
    "COHERE_API_KEY": _COHERE,
    "DEEPSEEK_API_KEY": "api.deepseek.com",
    "ELEVENLABS_API_KEY": {"hosts": ["api.elevenlabs.io"], "headers": ["xi-api-key"]},
    "FIREWORKS_API_KEY": "api.fireworks.ai",
    "FRED_API_KEY": {"hosts": ["api.stlouisfed.org"], "query": True},
    "GEMINI_API_KEY": _GEMINI,
    "GH_TOKEN": _GITHUB,
    "GITHUB_TOKEN": _GITHUB,
    "GOOGLE_API_KEY": _GEMINI,
    "GROQ_API_KEY": "api.groq.com",
    "HF_TOKEN": _HUGGING_FACE,
    "HUGGING_FACE_HUB_TOKEN": _HUGGING_FACE,
    "HUGGINGFACEHUB_API_TOKEN": _HUGGING_FACE,
    "KAGGLE_KEY": {"hosts": ["www.kaggle.com", "api.kaggle.com"]},
    "LANGCHAIN_API_KEY": _LANGSMITH,
    "LANGSMITH_API_KEY": _LANGSMITH,
    "MISTRAL_API_KEY": "api.mistral.ai",
    "OPENAI_API_KEY": "api.openai.com",
    "OPENROUTER_API_KEY": "openrouter.ai",
    "PERPLEXITY_API_KEY": "api.perplexity.ai",
    "REPLICATE_API_TOKEN": "api.replicate.com",
    "SERPAPI_API_KEY": {"hosts": ["serpapi.com"], "query": True},
    "TAVILY_API_KEY": "api.tavily.com",
    "TOGETHER_API_KEY": {"hosts": ["api.together.xyz", "api.together.ai"]},
    "VOYAGE_API_KEY": "api.voyageai.com",
    "WANDB_API_KEY": "api.wandb.ai",
    "XAI_API_KEY": "api.x.ai",
}
NAMES = tuple(_SCOPES)


@functools.lru_cache(256)
def known_scope(name: str) -> Scope | None:
    """Return where a well-known key may go, or None for any other name."""
    if (entry := _SCOPES.get(name.upper())) is None:
        return None
    return read_scope(entry if isinstance(entry, dict) else {"hosts": [entry]})
