"""What a self-hosted server says of its own window.

Every question goes through the model's own client, where it has one, so it reaches the same host
with the same credentials, proxy and certificates. It is never retried and follows no redirect.
"""

import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from langchain_core.language_models import BaseChatModel
lazy import openai

from langchain_context_budget import internals

logger = logging.getLogger(__name__)

_TIMEOUT = 2.0
# vLLM and SGLang, then the names that gateways use.
_WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")


def endpoint_of(llm: BaseChatModel) -> str | None:
    """Give the base URL of a model that speaks OpenAI's or Anthropic's API."""
    if is_litellm(llm):
        return getattr(llm, "api_base", None)
    client = internals.sdk_client(llm)
    return None if client is None else str(client.base_url)


def is_ollama(llm: BaseChatModel) -> bool:
    """Tell whether this is Ollama's own integration."""
    return internals.llm_type(llm) == "chat-ollama"


def is_litellm(llm: BaseChatModel) -> bool:
    """Tell whether this is `ChatLiteLLM`, whose models are named `provider/model`."""
    return internals.llm_type(llm) == "litellm-chat"


def served_window(llm: BaseChatModel, name: str) -> int | None:
    """Ask the model's server for the window of `name`; `None` if it will not say."""
    return _answer(partial(_ask_ollama if is_ollama(llm) else _ask_listing, llm, name), name)


def training_length(llm: BaseChatModel, name: str) -> int | None:
    """Ask Ollama for the longest context that `name` can have; `None` if it will not say."""
    return _answer(lambda: _trained(_ollama_page(llm, "/api/show", {"model": name})), name)


def _answer(ask: Callable[[], int | None], name: str) -> int | None:
    try:
        return ask()
    except Exception as error:  # Any failure, down to a page of HTML, only means "not known".
        logger.debug("The server did not give a window for %r: %s", name, type(error).__name__)
        return None


def _ask_listing(llm: BaseChatModel, name: str) -> int | None:
    if is_litellm(llm):  # It keeps no client of its own.
        key = getattr(llm, "api_key", None) or "none"
        client = openai.OpenAI(base_url=endpoint_of(llm), api_key=key)
        name = name.partition("/")[2] or name
    else:
        client = internals.sdk_client(llm)
    client = client.with_options(timeout=_TIMEOUT, max_retries=0)
    base = str(client.base_url).rstrip("/")

    def get(url: str) -> Any:
        return client.get(url, cast_to=object, options={"follow_redirects": False})

    # Anthropic's SDK keeps the version out of its base URL.
    page = get(f"{base}/models" if isinstance(client, openai.OpenAI) else f"{base}/v1/models")
    entry = _entry_for(
        name, page if isinstance(page, list) else page["data"]
    )  # Together's is bare.
    root = base.removesuffix("/v1")
    if entry.get("owned_by") == "llamacpp" and "n_ctx" not in entry["meta"]:  # An older build.
        return _positive(get(f"{root}/props")["default_generation_settings"]["n_ctx"])
    stated = [(entry.get("meta") or {}).get("n_ctx"), *map(entry.get, _WINDOW_FIELDS)]
    window = next(filter(None, map(_positive, stated)), None)
    # Ollama's ids all end in a tag. Only its own API has windows.
    if not window and ":" in entry.get("id", ""):
        return _loaded_window(lambda path: get(root + path), entry["id"])
    return window


def _entry_for(name: str, listed: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    name, by_id = name.lower(), {entry["id"].lower(): entry for entry in listed}
    if entry := by_id.get(name) or by_id.get(f"{name}:latest"):
        return by_id.get(str(entry.get("parent")).lower(), entry)  # An adapter has its base's.
    # llama.cpp serves its one model under any name.
    return listed[0] if len(listed) == 1 and "meta" in listed[0] else {}


def _ask_ollama(llm: BaseChatModel, name: str) -> int | None:
    loaded = _loaded_window(partial(_ollama_page, llm), name)
    shown = _ollama_page(llm, "/api/show", {"model": name})
    setting = re.search(r"^num_ctx\s+(\d+)", shown.get("parameters", ""), re.MULTILINE)
    # Another client may have loaded it with a larger window than our call will get.
    windows = [*filter(None, [loaded, int(setting[1]) if setting else None])]
    return min(*windows, _trained(shown) or windows[0]) if windows else None


def _ollama_page(llm: BaseChatModel, path: str, body: object = None) -> Any:
    method, http = "GET" if body is None else "POST", internals.ollama_http_client(llm)
    return http.request(method, path, json=body, timeout=_TIMEOUT, follow_redirects=False).json()


def _trained(shown: Mapping[str, Any]) -> int | None:
    info = shown.get("model_info") or {}
    lengths = (size for key, size in info.items() if re.fullmatch(r"[^.]+\.context_length", key))
    return _positive(next(lengths, None))


def _loaded_window(get: Callable[[str], Any], name: str) -> int | None:
    for loaded in get("/api/ps")["models"]:
        if loaded.get("name", "").lower() in (name.lower(), f"{name.lower()}:latest"):
            return _positive(loaded.get("context_length"))
    return None


def _positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
