"""How much a model takes, and how much of that a call sets aside for the reply."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.language_models import BaseChatModel
lazy from genai_prices.data import providers
lazy from genai_prices.data_snapshot import get_snapshot

from langchain_context_budget import internals
from langchain_context_budget.metering.servers import (
    endpoint_of,
    is_litellm,
    is_ollama,
    served_window,
    training_length,
)


@dataclass(frozen=True)
class Limits:
    """What one request to a model may hold.

    Attributes:
        window: Tokens for the prompt and the reply together.
        source: Where `window` came from: "setting", "num_ctx", "server", "profile", "catalogue"
            or "provider error".
        input_cap: A lower limit on the prompt alone, if the provider has one.
        max_output: The longest reply that the model can give.
        max_bytes: The largest request body.
        max_images: The most images in one request.
        max_pages: The most pages in its PDFs.
        max_documents: The most document files.
        max_recordings: The most sounds and videos.
        input_only: Whether `window` is for the prompt alone, and the reply has room of its own.
    """

    window: int
    source: str
    input_cap: int | None = None
    max_output: int | None = None
    max_bytes: int | None = None
    max_images: int | None = None
    max_pages: int | None = None
    max_documents: int | None = None
    max_recordings: int | None = None
    input_only: bool = False

    def for_prompt(self, reserved: int) -> int:
        """The most tokens that a prompt may take, if this many are kept for the reply."""
        left = self.window if self.input_only else max(self.window - reserved, 0)
        return left if self.input_cap is None else min(left, self.input_cap)

    def lowered(self, fields: Mapping[str, int]) -> Limits:
        """These limits, with each named one no higher than an overflow error has shown it to be."""
        changes: dict[str, Any] = {
            name: value
            for name, value in fields.items()
            if (own := getattr(self, name)) is None or value < own
        }
        if "window" in changes:
            changes |= {"source": "provider error", "input_only": False}
        return replace(self, **changes) if changes else self


_REPLY_CAPS = (
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "max_new_tokens",
    "max_tokens_to_sample",
    "max_gen_len",
    "num_predict",
    "n_predict",
    "maxOutputTokens",
    "maxTokens",
)
_NESTED = ("generation_config", "inference_config", "inferenceConfig", "options", "model_kwargs")

# From GPT-5 on, OpenAI keeps the longest reply's room out of the input, whatever a call asks for.
_CAPPED_INPUT = re.compile(r"\bgpt-(?:[5-9]|daybreak)")
_GPT_OUTPUT = 128_000
_GPT_SMALLEST_CAP = 272_000
# The catalogue files ChatGPT's smaller variants under the models whose prices they share.
_GPT_CHAT = re.compile(r"gpt-5(?:\.\d)?-chat")
_GPT_CHAT_WINDOW = 128_000

# Only these names say what is behind an unknown endpoint. Open weights run at any window.
_HOSTED_ONLY = re.compile(r"gpt-(?!oss)|chatgpt|o\d|claude|gemini|grok")
_FIRST_PARTY = ("https://api.openai.com/", "https://api.anthropic.com")
_CATALOGUE_IDS = {"amazon_bedrock": "aws", "anthropic-bedrock": "aws", "xai": "x-ai"}


def limits_of(llm: BaseChatModel, window: int | None) -> Limits:
    """Find a model's limits: from the setting, else its server, its profile or the catalogue.

    This may block for a few seconds, on a self-hosted server or on loading the catalogue.

    Args:
        llm: The model that will answer.
        window: The user's `Budget.window`.

    Raises:
        ValueError: If nothing states the window.
    """
    name = model_name(llm)
    if window is None:
        limits = _served(llm, name) or _published(llm, name) or _listed(llm, name)
    else:
        limits = Limits(window, "setting", max_output=_profile(llm, "max_output_tokens"))
        known = _from_profile(llm, name)
        if known and known.input_cap and known.input_cap < window <= known.window:
            limits = replace(limits, input_cap=known.input_cap)
        if is_ollama(llm) and 0 < (num_ctx := vars(llm).get("num_ctx") or 0) < window:
            limits = Limits(num_ctx, "num_ctx")  # Ollama would drop the rest without a word.
    if limits is None:
        raise ValueError(
            f"The context window of {name!r} is not known. Give it in tokens, as in "
            f"budget=Budget(window=32_000){_other_remedy(llm)}."
        )
    return _with_size_limits(limits, llm, name)


def reserve_of(llm: BaseChatModel, kwargs: Mapping[str, Any]) -> tuple[int, str] | None:
    """Give the cap on a call's reply and the setting that holds it; `None` if there is no cap.

    The call's replaces the model's. Where the client may send either of two, it is the larger.
    """
    fields = vars(with_call_options(llm, kwargs))
    cap, rivals = _cap_in(kwargs) or _cap_in(fields), []
    # The SDKs merge `extra_body` over all else, and only a call's own replaces the model's.
    if (extra := kwargs.get("extra_body", _extra_body(fields))) and isinstance(extra, Mapping):
        rivals.append(_cap_in(extra))
    # `ChatOpenAI` writes its own `max_tokens` over a call's `max_output_tokens`.
    if "max_output_tokens" in kwargs and internals.uses_responses_api(llm, kwargs):
        rivals.append(_cap_in(fields))
    return max(filter(None, [cap, *rivals]), default=None) if rivals else cap


def with_call_options(llm: BaseChatModel, kwargs: Mapping[str, Any]) -> BaseChatModel:
    """The model as a call sets it up. With `ChatOllama`, `options=` replaces all of its own."""
    options = kwargs.get("options")
    if options is None or not is_ollama(llm):
        return llm
    return llm.model_copy(update={name: options.get(name) for name in ("num_ctx", "num_predict")})


def unasked_reply_room(llm: BaseChatModel, cap: int, limits: Limits) -> int:
    """The tokens of a reply cap that lie beyond the window that was set, and that nobody chose.

    With no `max_tokens`, `ChatAnthropic` asks for the model's longest reply. The provider holds
    that against the model's real window, which may be far larger than `Budget(window=...)`.
    """
    if internals.llm_type(llm) != "anthropic-chat" or cap != limits.max_output:
        return 0
    real = _profile(llm, "max_input_tokens") if limits.source == "setting" else None
    return max((real or 0) - limits.window, 0)


def model_name(llm: BaseChatModel) -> str:
    """Give the name that says most about which model this is."""
    for attribute in ("base_model_id", "model_name", "model", "model_id", "deployment_name"):
        name = getattr(llm, attribute, None)
        if name and isinstance(name, str):
            return name
    return internals.llm_type(llm)


def _extra_body(fields: Mapping[str, Any]) -> Any:
    return fields.get("extra_body") or (fields.get("model_kwargs") or {}).get("extra_body")


def _cap_in(settings: Mapping[str, Any]) -> tuple[int, str] | None:
    for place in _places(settings):
        for name in _REPLY_CAPS:
            cap = place.get(name)
            if type(cap) is int and cap > 0:  # Local servers take -1 for "no cap".
                return cap, name
    return None


def _places(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield each mapping that may hold a reply cap, the one that wins on the wire first."""
    yield settings
    for key in _NESTED:
        if (nested := settings.get(key)) is not None:
            yield nested if isinstance(nested, Mapping) else getattr(nested, "__dict__", {})


def _served(llm: BaseChatModel, name: str) -> Limits | None:
    if is_ollama(llm) and (num_ctx := getattr(llm, "num_ctx", None)):
        trained = training_length(llm, name)  # Ollama lowers a larger `num_ctx` without a word.
        return (
            Limits(trained, "server")
            if trained and trained < num_ctx
            else Limits(num_ctx, "num_ctx")
        )
    window = served_window(llm, name) if _is_self_hosted(llm) else None
    return Limits(window, "server") if window else None


def _listed(llm: BaseChatModel, name: str) -> Limits | None:
    """Ask a host of open models, such as OpenRouter, for one that the catalogue lacks."""
    url = endpoint_of(llm)
    if url is None or url.startswith(_FIRST_PARTY) or _is_azure(llm) or _is_self_hosted(llm):
        return None
    window = served_window(llm, name)
    return Limits(window, "server") if window else None


def _is_self_hosted(llm: BaseChatModel) -> bool:
    if is_ollama(llm):
        return True
    url = endpoint_of(llm)
    if url is None or url.startswith(_FIRST_PARTY) or _is_azure(llm):
        return False
    return _vendor_at(url) is None


def _vendor_at(url: str) -> str | None:
    if not url.startswith("https:"):
        return None
    if re.match(r"https://[^/]+\.(?:amazonaws\.com|api\.aws)/", url) and "bedrock" in url:
        return "aws"

    # Modal's addresses are its customers' own servers.
    return next((p.id for p in providers if p.id != "modal" and re.match(p.api_pattern, url)), None)


def _published(llm: BaseChatModel, name: str) -> Limits | None:
    return _from_profile(llm, name) or _from_catalogue(llm, name) or _from_litellm(llm, name)


def _from_litellm(llm: BaseChatModel, name: str) -> Limits | None:
    """Read LiteLLM's own table, but not for a local server, which runs a model at any window."""
    if not is_litellm(llm) or _is_self_hosted(llm) or name.startswith("ollama"):
        return None
    table = vars(llm)["client"].model_cost
    entry = table.get(name) or table.get(name.partition("/")[2]) or {}
    tokens = entry.get("max_input_tokens")
    return _split(name, tokens, "catalogue", entry.get("max_output_tokens")) if tokens else None


def _from_profile(llm: BaseChatModel, name: str) -> Limits | None:
    tokens = _profile(llm, "max_input_tokens")
    return _split(name, tokens, "profile", _profile(llm, "max_output_tokens")) if tokens else None


def _from_catalogue(llm: BaseChatModel, name: str) -> Limits | None:
    if is_ollama(llm) or (_is_azure(llm) and not getattr(llm, "model_name", None)):
        return None  # The owner chose this name, so it may resemble any model's.

    plain = _plain_name(name)
    lookups: list[tuple[str, str | None]] = []
    if not _is_self_hosted(llm):
        vendor = _vendor_at(endpoint_of(llm) or "") or _provider(llm)
        vendor = _CATALOGUE_IDS.get(vendor, vendor)
        if version := getattr(llm, "model_version", None):
            lookups.append((f"{name}-{version}", vendor))
        lookups += [(name, vendor), (plain, vendor)]
    if _HOSTED_ONLY.match(plain):
        lookups.append((plain, None))
    for reference, provider in lookups:
        try:
            _, model = get_snapshot().find_provider_model(reference, None, provider, None)
        except LookupError:
            continue
        if window := _GPT_CHAT_WINDOW if _GPT_CHAT.match(plain) else model.context_window:
            return _split(plain, window, "catalogue", None)
    return None


def _plain_name(name: str) -> str:
    """Strip what fine-tuning, a cloud or a gateway adds to a model's name."""
    name = name.lower().removeprefix("ft:").rpartition("/")[2]
    name = re.sub(r"^(?:[a-z-]+\.)?(?:anthropic|openai)\.", "", name)
    name = re.split(r":|\.ft-", name)[0]
    return re.sub(r"-v\d$", "", name).replace("@", "-").replace("gpt-35", "gpt-3.5")


def _split(name: str, tokens: int, source: str, max_output: int | None) -> Limits:
    """Tell the window from the input cap, since a published figure may be either."""
    if not _CAPPED_INPUT.search(name) or tokens < _GPT_SMALLEST_CAP:
        return Limits(tokens, source, max_output=max_output, input_only="gemini" in name.lower())
    window = max(tokens, _GPT_SMALLEST_CAP + _GPT_OUTPUT)
    return Limits(window, source, window - _GPT_OUTPUT, max_output or _GPT_OUTPUT)


def _with_size_limits(limits: Limits, llm: BaseChatModel, name: str) -> Limits:
    if "claude" not in name.lower() or limits.source in ("server", "num_ctx") or is_ollama(llm):
        return limits
    window = _profile(llm, "max_input_tokens") or limits.window
    images = 100 if window <= 200_000 else 600
    if "bedrock" not in internals.llm_type(llm):
        return replace(limits, max_bytes=32_000_000, max_images=images)
    converse = "converse" in internals.llm_type(llm) or getattr(llm, "beta_use_converse_api", False)
    return replace(limits, max_bytes=20_000_000, max_images=20 if converse else images)


def _other_remedy(llm: BaseChatModel) -> str:
    if is_ollama(llm):
        return ", or set num_ctx on the model"
    if _is_azure(llm):
        return ", or name the model behind the deployment with model=..."
    return ", or check that its server is up" if _is_self_hosted(llm) else ""


def _profile(llm: BaseChatModel, key: str) -> int | None:
    value = dict(llm.profile or {}).get(key)
    return value if isinstance(value, int) and value > 0 else None


def _provider(llm: BaseChatModel) -> str:
    return internals.traced_as(llm).get("ls_provider", "")


def _is_azure(llm: BaseChatModel) -> bool:
    return internals.llm_type(llm).startswith("azure")
