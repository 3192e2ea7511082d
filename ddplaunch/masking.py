"""Finds keys, tokens and passwords by what they are called, and masks them in commands and in text."""

import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

MASK = "***"
_SHORTEST_SOUGHT = 6  # a shorter value would turn up in text by chance

# The next four patterns are matched against a name's words, in lower case and joined by spaces.
_PLAINLY_SECRET = re.compile(
    r"(pass ?word|passwd|pass ?phrase|secret|credential|authorization|webhook)s?\b"
    r"|(api|access|auth|private|licen[cs]e) ?keys?\b|(api|access|auth|bearer|refresh|hf|hub) ?tokens?\b|\btoken hf\b"
)
_PERHAPS_SECRET = re.compile(r"(token|\b(key|pass|pwd|pw|pat|auth|bearer|cookie|dsn|sig|signature))( value| str)?$")
_ONLY_ABOUT_ONE = re.compile(r"\b(file|path|dir|env|var|name|type|len|length|size|stdin|ttl|timeout)$")
_OF_TRAINING = re.compile(
    r"\b(max|min|num|n|per|top|first|last|next|start|end|stop|eos|bos|eot|eod|pad|padding|unk|mask|cls|sep|special"
    r"|placeholder|initializer|class|instance|image|img|video|audio|text|label|target|input|output|prompt|response"
    r"|answer|question|caption|content|json|column|sort|group|metric|monitor|loss|reward|cache|dict|state|ckpt"
    r"|checkpoint|rng|prng|dim|d|query|forward|backward|single|multi|one|two|second|low|high) ?(token|key|pass)$"
)
_NO_VALUES = ("", "true", "false", "none", "null")

_FLAG = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]", re.DOTALL)
_TAKES_NEXT_WORD = re.compile(r"-[\w.-]+|\w+[._][\w.]+")  # a flag, or yacs's `WANDB.API_KEY value`
_NAME_INSIDE = re.compile(r"""(?<![\w.-])(?<!//)(?:(-[\w.-]+)\s+(?!--)|([\w.-]+)\\?["']?\s*[=:]\s*)""")
_NEXT_SETTING = r""",\s*["']?[\w.-]+["']?\s*[=:]|&[\w.-]+="""
_VALUE_INSIDE = re.compile(rf"""\\?"(.*?)\\?"|'(.*?)'|(?:Bearer |Basic )?(\S+?)(?={_NEXT_SETTING}|\}}*(?:\s|$))""")
_WHOLE_SETTING = re.compile(
    r"(--notify)=(.+)"
    r"|(-[\w.-]+)=(.+?)(?=\s--|$)"
    rf"|\+*([\w.-]+)=(.+?)(?={_NEXT_SETTING}|\s\+*[\w.-]+=|\s--|$)",
    re.DOTALL,
)
_URL_PASSWORD = re.compile(r"""://[^\s/:@\[]*:(?!\d+/)((?:(?!://)[^\s"']){1,500})@|https?://([^\s/:@"']+)@""")
_URL_PARAMETER = re.compile(r"""[?&]([\w.-]+)=([^\s&"')]+)""")


class _Span(NamedTuple):
    start: int
    end: int
    name: str = ""


def _words_of(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def is_secret_name(name: str) -> bool:
    """True for any key or token that is not known from training: `--acme-key`, but not `--sort-key`."""
    words = _words_of(name)
    if _ONLY_ABOUT_ONE.search(words):
        return False
    return bool(_PLAINLY_SECRET.search(words) or (_PERHAPS_SECRET.search(words) and not _OF_TRAINING.search(words)))


def _last_group(found: re.Match[str], name: str = "") -> _Span:
    return _Span(*found.span(found.lastindex or 0), name)


def _in_urls(text: str) -> Iterator[_Span]:
    yield from map(_last_group, _URL_PASSWORD.finditer(text))
    yield from (_last_group(found, found[1]) for found in _URL_PARAMETER.finditer(text) if is_secret_name(found[1]))


def _in_word(word: str) -> Iterator[_Span]:
    """Find the secrets in one word, which may hold settings, JSON or a whole command."""
    if whole := _WHOLE_SETTING.match(word):
        name = whole[1] or whole[3] or whole[5]
        if name == "--notify" or is_secret_name(name):
            yield _last_group(whole, name)
    for found in _NAME_INSIDE.finditer(word):
        name = found[1] or found[2]
        if is_secret_name(name) and (value := _VALUE_INSIDE.match(word, found.end())):
            yield _last_group(value, name)
    yield from _in_urls(word)


def _in_command(words: Sequence[str]) -> Iterator[tuple[str, list[_Span]]]:
    flag = ""  # the secret flag whose value comes next
    for word in words:
        if flag and not _FLAG.fullmatch(word):
            spans = [_Span(0, len(word), flag)]
            flag = flag if flag.endswith(("keys", "tokens")) else ""
        else:
            spans = list(_in_word(word))
            is_secret_flag = word == "--notify" or (_TAKES_NEXT_WORD.fullmatch(word) and is_secret_name(word))
            flag = word if is_secret_flag and not word.endswith(".py") else ""
        yield word, [span for span in spans if word[span.start : span.end].lower() not in _NO_VALUES]


def _without(text: str, spans: Iterable[_Span]) -> str:
    parts, position = [], 0
    for span in sorted(spans):
        if span.start >= position:
            parts += [text[position : span.start], MASK]
        position = max(position, span.end)
    return "".join([*parts, text[position:]])


def mask_command(words: Sequence[str]) -> list[str]:
    """Mask the secrets in a command. `--notify`'s value is masked whole, since a webhook's address is its password."""
    return [_without(word, spans) for word, spans in _in_command(words)]


def secret_values(words: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Return the secret values to look for in text, the longest first."""
    named = [(span.name, word[span.start : span.end]) for word, spans in _in_command(words) for span in spans]
    named += [(name, value) for name, value in environment.items() if is_secret_name(name)]
    values = {value for name, value in named if len(value) >= _SHORTEST_SOUGHT and not _is_ordinary(name, value)}
    return sorted(values, key=len, reverse=True)


def _is_ordinary(name: str, value: str) -> bool:
    """True for a value such as that of `--field-key input_ids` or $PWD. Masking it would garble tracebacks."""
    words = _words_of(name)
    if _PLAINLY_SECRET.search(words):
        return False
    return value.startswith("/") or (words.endswith("key") and bool(re.fullmatch(r"[a-z_./]+", value)))


@functools.cache
def _own_secrets() -> list[str]:
    return secret_values(sys.argv[1:], os.environ)


def mask_text(text: str, secrets: Sequence[str] | None = None) -> str:
    """Mask the secrets in URLs, and known ones: by default those in this process's arguments and variables."""
    for secret in _own_secrets() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return _without(text, _in_urls(text))


def mask_output(data: bytes) -> bytes:
    """Mask a rank's output, as many scripts print their arguments. For speed, only known values are sought."""
    for secret in _own_secrets():
        data = data.replace(os.fsencode(secret), MASK.encode())
    return data
