"""Keeps secrets out of a command, which every user can list: they travel in the environment."""

import re
from collections.abc import Mapping, Sequence

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.secrets import secret_spans
from vllm_ds4_overlay.base.variables import Variable

_NAME = Variable.FLAG_SECRET.format(r"\d+")
_PLACEHOLDER = re.compile(rf"\$\{{({_NAME})\}}")


def withhold(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The words with a placeholder for each secret, and the variables that hold the secrets."""
    public, variables = [], dict[str, str]()
    for word, spans in zip(words, secret_spans(words), strict=True):
        for start, end in reversed(spans):
            name = Variable.FLAG_SECRET.format(len(variables) + 1)
            variables[name] = word[start:end]
            word = f"{word[:start]}${{{name}}}{word[end:]}"
        public.append(word)
    return public, variables


def restore(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    def secret(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in env:
            raise BadInputError(f"the command needs a secret in {placeholder[1]}; export it")
        return env[placeholder[1]]

    return [_PLACEHOLDER.sub(secret, word) for word in words]


def withheld(env: Mapping[str, str]) -> list[str]:
    return [value for name, value in env.items() if re.fullmatch(_NAME, name)]
