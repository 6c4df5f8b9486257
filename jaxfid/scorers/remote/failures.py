"""What an error reply means: try again, give up on this prompt, or stop the run."""

import math
import re
import time
from dataclasses import replace
from typing import Any

from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.provider import (
    NEW_LIMIT,
    NO_REASONING,
    RESPONSES,
    Json,
    NoAnswer,
    Request,
    Response,
    dig,
    items,
)
from jaxfid.store.atomic import storable

_TOO_LONG = re.compile(
    r"context[_ ](length|size|window)|exceeds the maximum number of tokens|prompt is too long"
    r"|max_new_tokens` must be|maximum model length|exceeds? context limit",
    re.IGNORECASE,
)
_BLOCKED = re.compile(r"content[_ ]filter|content_policy_violation|invalid_prompt")
_NO_QUOTA = re.compile(r"insufficient_quota|PerDay|credit balance is too low|API usage limits")
_WITHDRAWN = re.compile(r"non-serverless|model_not_available|model_decommissioned")
_BAD_KEY = re.compile(r"API key (not valid|expired)|API_KEY_INVALID")
#: A reply has at least one of these.
_CONTENT = (
    *("choices", "candidates", "promptFeedback", "prompt", "prompt_logprobs"),
    *("content", "stop_reason"),
)
_CHOICES = re.compile(
    r"""['"`]n['"`]|\bn(?:_cmpl)?\s*(?:[=>]|must|cannot|is\b|should|parameter)|parameter:? n\b"""
    r"|candidate_?count|multiple (?:candidates|choices)|one completion choice",
    re.IGNORECASE,
)
_NO_LOG_PROBS = (
    "This model gives no log-probabilities as asked. A newer GPT model may need the settings of "
    "the gpt-5.2 preset, and Gemini may need api.vertex=true."
)
TIMEOUT_ADVICE = (
    "A call that is given up may still be billed. Raise api.timeout, lower api.concurrency, or "
    "check the server."
)
_EMPTY = "the reply is empty"

#: Words of a refusal, and what to do about it. The first match counts.
_FIXES = (
    (_NO_QUOTA.pattern, "The account's quota is used up; add credit or wait for it to renew."),
    (
        _WITHDRAWN.pattern,
        "The service no longer offers this model on demand. Choose another, or serve it yourself.",
    ),
    (
        r"No endpoints found that (can handle|support)",
        "No provider of this model takes all of the request's options. Choose another model or "
        "provider, or set api.readout=sample if it lists no log-probabilities.",
    ),
    (_CHOICES.pattern, "Set api.samples_per_call=1."),
    (r"prefill", "This model takes no prefill. Leave out task.prefill and any reasoning."),
    (r"tool_?choice", "Leave out api.tool_choice, or set it to what this model takes."),
    (
        r"temperature|top_?p\b",
        "Take the rejected option out of api.extra, or out of api.pin. A reply is written at "
        "temperature 0; set api.extra.temperature to null to take a sampled one.",
    ),
    (r"less than or equal to (\d+)", r"Set api.top_k=\1."),
    (r"Could not finish the message", "Set api.max_tokens=8, or raise api.reply_tokens."),
    (
        r"unsupported value.*(reasoning.effort|'none')|reasoning.effort.*does not support",
        "This model lacks that effort. Take reasoning_effort out of api.extra, or choose another.",
    ),
    (r"reasoning_effort", "Set api.extra.reasoning_effort to none."),
    (r"max_completion_tokens", "Set api.extra.max_completion_tokens to null."),
    (
        r"thinking",
        "Set api.extra.generationConfig.thinkingConfig (Claude: api.extra.thinking) to null, or "
        "to what it takes.",
    ),
    (r"log_?probs", _NO_LOG_PROBS),
)

#: Words of a refusal that says how the same request must be sent.
_NEEDS = {
    RESPONSES: r"(use|only (supported|available) in) (the )?(/?v1/responses|Responses API)",
    NEW_LIMIT: r"use \W*max_completion_tokens",
    NO_REASONING: r"(?=.*reasoning_content).*(unsupported|unknown|unrecogni|not (allow|permit))",
}

#: They change what is drawn, and are pinned with top_p. llama.cpp has the first two on by default,
#: and vLLM takes all three from the checkpoint.
CUTS = ("top_k", "min_p", "repetition_penalty")
# top_p is given up before temperature: some servers take either option, and not both.
_PIN_MENTIONS = {
    "repetition_penalty": r"repetition[_ -]?penalty",
    "top_k": r"top[_ -]?k\b",
    "min_p": r"min[_ -]?p\b",
    "top_p": r"top[_ -]?p\b",
    "temperature": r"temperature",
}


class CallFailed(ServerFailure):
    """One request got no answer, after any retries. `response` is the last that came."""

    def __init__(self, message: str, response: Response) -> None:
        super().__init__(message)
        self.response = response


def normalised(response: Response) -> Response:
    """Gateways send some errors, and some pages of HTML, with status 200."""
    body = response.body
    if response.status != 200:
        return response
    if not isinstance(body, dict):
        return Response(None, f"the reply is not a JSON object: {body}")
    if body.get("error") and not (body.get("choices") or body.get("candidates")):
        code = dig(body, "error", "code")
        status = code if isinstance(code, int) and code >= 400 else 502
        return Response(status, body, response.headers)
    if not any(body.get(name) for name in _CONTENT):
        return replace(response, flaw=_EMPTY)
    return response


def gist(response: Response) -> str:
    if response.flaw:
        return response.flaw
    body = response.body
    message = dig(body, "error", "message") or dig(body, "message") or dig(body, "error") or body
    status = "" if response.status is None else f"HTTP {response.status}: "
    return status + storable(" ".join(str(message).split())[:300].rstrip("."))


def is_transient(response: Response) -> bool:
    if response.status == 429:
        return is_rate_limit(response)
    return bool(response.flaw) or response.status in (None, 408, 409, *range(500, 600))


def is_unreadable(response: Response) -> bool:
    """Whether the model did reply, but no score can be read from it."""
    return response.flaw not in (None, _EMPTY)


def is_rate_limit(response: Response) -> bool:
    return response.status == 429 and not _NO_QUOTA.search(str(response.body))


def may_be_the_prompts(response: Response) -> bool:
    """Whether one prompt could cause this failure. A key, a quota or a lost model cannot."""
    text = str(response.body)
    if response.status in (401, 402, 404, 410, 429):
        return False
    return not (_BAD_KEY.search(text) or _NO_QUOTA.search(text))


def names_a_setting(response: Response) -> bool:
    return not is_transient(response) and _known_fix(response) is not None


def refuses_log_probs(response: Response) -> bool:
    """Also where they come only with the reasoning turned off, which the model will not have."""
    about = re.search(r"log_?probs|reasoning_effort|thinking", str(response.body), re.IGNORECASE)
    return bool(about) and names_a_setting(response) and "less than" not in str(response.body)


def may_refuse_choices(response: Response) -> bool:
    """Whether asking for several replies at once could be the cause."""
    if response.status in (400, 422) and not names_a_setting(response):
        return may_be_the_prompts(response)
    return response.status in (400, 422, 500) and bool(_CHOICES.search(str(response.body)))


def new_need(request: Request, refusal: Response) -> str | None:
    if refusal.status not in (400, 404, 422):
        return None
    untried = (need for need in _NEEDS if need not in request.needs)
    return next((need for need in untried if re.search(_NEEDS[need], gist(refusal), re.I)), None)


def fewer_pins(pinned: tuple[str, ...], refusal: Response) -> tuple[str, ...]:
    """Those to try next. They are the same if the refusal is not about any of them."""
    if refusal.status not in (400, 422):
        return pinned
    for rejected, mention in _PIN_MENTIONS.items():
        if rejected in pinned and re.search(mention, str(refusal.body), re.IGNORECASE):
            return tuple(name for name in pinned if name != rejected)
    if names_a_setting(refusal) or not may_be_the_prompts(refusal):
        return pinned
    # A refusal that names no cause may be of any.
    usual = tuple(name for name in pinned if name not in CUTS)
    return () if usual == pinned else usual


def prompt_fault(request: Request, response: Response) -> NoAnswer | None:
    """Set where this one prompt is turned down, and would be again."""
    if response.status not in (400, 413, 422):
        return None
    text = str(response.body)
    if response.status == 413 or _TOO_LONG.search(text):
        return NoAnswer(gist(response), of_prompt=True, status="too_long")
    if _BLOCKED.search(text):
        return NoAnswer(f"blocked: {gist(response)}", of_prompt=True)
    # Ablating a message's only segment leaves it empty, which some servers turn down.
    emptied = not all(turn.text.strip() or turn.tool_calls for turn in request.prompt.dialogue)
    if emptied and re.search(r"empty|text parameter|content", text, re.I):
        return NoAnswer(f"empty message: {gist(response)}", of_prompt=True)
    return None


def answer_body(request: Request, response: Response) -> Json:
    """Raises `NoAnswer` if the prompt was turned down."""
    if response.status != 200:
        raise prompt_fault(request, response) or NoAnswer(gist(response))
    return response.body


def advice(response: Response, address: Address, retries: int) -> str:
    """What to do about a call that has failed for good."""
    if response.timed_out:
        return TIMEOUT_ADVICE
    if not is_transient(response):
        gone = response.status in (404, 410) or _WITHDRAWN.search(str(response.body))
        return address.notice if gone and address.notice else _fix(response, address.key_envs)
    if response.status == 429:
        remedy = "Lower api.concurrency or api.calls_per_minute"
    elif response.status is None:
        remedy = "Check the server and api.base_url, or raise api.retries"
    else:
        remedy = "Repeat the command once the server is well again, or raise api.retries"
    return f"Gave up after {retries} retries. {remedy}."


def _fix(response: Response, key_envs: tuple[str, ...]) -> str:
    check_key = f"Check the key in {' or '.join(key_envs)}, and its access to this model."
    if not key_envs:
        check_key = "This server was sent no key. Name the variable that holds it in api.key_env."
    if response.status in range(300, 400):
        return "No redirect is followed. Put the server's new address in api.base_url."
    if response.status == 401 or _BAD_KEY.search(str(response.body)):
        return check_key
    return _known_fix(response) or {
        402: "Add credit to the account.",
        403: check_key,
        404: "Check the model's name and api.base_url; the model may have been retired.",
    }.get(response.status or 0, "Check the model's api settings.")


def _known_fix(response: Response) -> str | None:
    for pattern, remedy in _FIXES:
        if match := re.search(pattern, str(response.body), re.IGNORECASE):
            return match.expand(remedy)
    return None


def retry_after(response: Response) -> float | None:
    """The seconds that the server asks us to wait."""
    header = response.headers.get("retry-after")
    asked = [
        _seconds(response.headers.get("retry-after-ms")) / 1000,
        _seconds(header),
        _seconds_until(header),
        *(  # Gemini says it in the body, as "7s".
            _seconds(str(dig(detail, "retryDelay")).removesuffix("s"))
            for detail in items(response.body, "error", "details")
        ),
    ]
    return next((max(seconds, 0) for seconds in asked if not math.isnan(seconds)), None)


def _seconds(text: Any) -> float:
    try:
        return float(text)
    except (TypeError, ValueError):
        return math.nan


def _seconds_until(date: str | None) -> float:
    from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

    try:
        return parsedate_to_datetime(date or "").timestamp() - time.time()
    except (ValueError, OverflowError):
        return math.nan
