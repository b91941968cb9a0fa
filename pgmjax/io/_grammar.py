"""Parsing with Lark, with its failures put in a reader's terms."""

from collections.abc import Mapping
from typing import Any

from lark import Lark, Transformer, UnexpectedInput, UnexpectedToken

from pgmjax.io._text import unexpected


class Grammar:
    """An LALR parser. `terms` describes, for messages, the terminals that are not plain words."""

    def __init__(self, rules: str, transformer: Transformer, terms: Mapping[str, str]) -> None:
        self._parser = Lark(rules, parser="lalr", transformer=transformer)
        self._terms = terms

    def parse(self, text: str) -> Any:
        try:
            return self._parser.parse(text)
        except UnexpectedInput as error:
            names = error.expected if isinstance(error, UnexpectedToken) else error.allowed  # type: ignore[attr-defined]
            ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
            position = None if ended else error.pos_in_stream
            raise unexpected(text, position, map(self._describe, names)) from None

    def _describe(self, terminal: str) -> str:
        if terminal in ("$END", "<END-OF-FILE>"):
            return "the end of the file"
        return self._terms.get(terminal) or repr(self._parser.get_terminal(terminal).pattern.value)
