"""What a self-hosted server says of its own window.

Every question goes through the model's own client, so it reaches the same host with the same
credentials, proxy and certificates. It is never retried and follows no redirect.
"""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.language_models import BaseChatModel

from langchain_context_budget import internals

logger = logging.getLogger(__name__)

_TIMEOUT = 2.0
# vLLM and SGLang, then the names that gateways use.
_WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")


def endpoint_of(llm: BaseChatModel) -> str | None:
    """Give the base URL of a model that speaks through the OpenAI or Anthropic SDK."""
    client = internals.sdk_client(llm)
    return None if client is None else str(client.base_url)


def is_ollama(llm: BaseChatModel) -> bool:
    """Tell whether this is Ollama's own integration."""
    return internals.llm_type(llm) == "chat-ollama"


def served_window(llm: BaseChatModel, name: str) -> int | None:
    """Ask the model's server for the window of `name`; `None` if it will not say."""
    try:
        return _ask_ollama(llm, name) if is_ollama(llm) else _ask_listing(llm, name)
    except Exception as error:  # Any failure, down to a page of HTML, only means "not known".
        logger.debug("The server did not give a window for %r: %s", name, type(error).__name__)
        return None


def _ask_listing(llm: BaseChatModel, name: str) -> int | None:
    client = internals.sdk_client(llm).with_options(timeout=_TIMEOUT, max_retries=0)
    base = str(client.base_url).rstrip("/")

    def get(url: str) -> Any:
        return client.get(url, cast_to=object, options={"follow_redirects": False})

    # Anthropic's SDK keeps the version out of its base URL.
    listed = get(f"{base}/models" if hasattr(llm, "root_client") else f"{base}/v1/models")["data"]
    entry = _entry_for(name, listed)
    root = base.removesuffix("/v1")
    if entry.get("owned_by") == "llamacpp" and "n_ctx" not in entry["meta"]:  # An older build.
        return _positive(get(f"{root}/props")["default_generation_settings"]["n_ctx"])
    if entry.get("owned_by") == "library":  # Ollama's OpenAI face; only its own API has windows.
        return _loaded_window(lambda path: get(root + path), name)
    stated = [(entry.get("meta") or {}).get("n_ctx"), *map(entry.get, _WINDOW_FIELDS)]
    return next(filter(None, map(_positive, stated)), None)


def _entry_for(name: str, listed: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    by_id = {entry.get("id"): entry for entry in listed}
    if entry := by_id.get(name) or by_id.get(f"{name}:latest"):
        return by_id.get(entry.get("parent") or entry["id"], entry)  # An adapter has its base's.
    # llama.cpp serves its one model under any name.
    return listed[0] if len(listed) == 1 and "meta" in listed[0] else {}


def _ask_ollama(llm: Any, name: str) -> int | None:
    def ask(path: str, body: object = None) -> Any:
        method = "GET" if body is None else "POST"
        http = internals.ollama_http_client(llm)
        return http.request(
            method, path, json=body, timeout=_TIMEOUT, follow_redirects=False
        ).json()

    if window := _loaded_window(ask, name):
        return window
    # A model that is not loaded yet has a known window only if its Modelfile sets one.
    parameters = ask("/api/show", {"model": name}).get("parameters", "")
    setting = re.search(r"^num_ctx\s+(\d+)", parameters, re.MULTILINE)
    return _positive(int(setting[1])) if setting else None


def _loaded_window(get: Callable[[str], Any], name: str) -> int | None:
    for loaded in get("/api/ps")["models"]:
        if loaded.get("name") in (name, f"{name}:latest"):
            return _positive(loaded.get("context_length"))
    return None


def _positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
