"""A Markdown parser for model output, which often is not Markdown.

CommonMark would change such text: it trims indentation, reads `2*3*4` and `__init__` as emphasis, and drops
the backslashes of LaTeX. This parser keeps all of those, and treats HTML and entities as text.
"""

import re

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

_DISABLED_RULES = ["autolink", "entity", "escape", "image", "lheading", "newline", "reference"]
_OPERAND_END, _OPERAND_START = re.compile(r"[A-Za-z0-9)\]/]"), re.compile(r"[A-Za-z0-9(]")
_QUOTE_START = re.compile(r">(?: |\n|$)")


class ModelOutputParser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False})
        self.enable(["table", "strikethrough"]).disable(_DISABLED_RULES)
        self.block.ruler.at("paragraph", _parse_paragraph)
        self.block.ruler.at("code", _parse_indented_code)
        self.block.ruler.at("blockquote", _parse_blockquote, {"alt": ["paragraph", "blockquote", "list"]})
        self.inline.ruler.at("emphasis", _parse_emphasis)
        self.inline.ruler.at("link", _parse_link)

    def normalizeLink(self, url: str) -> str:
        return url

    def validateLink(self, url: str) -> bool:
        return url.startswith(("http://", "https://"))


def _parse_paragraph(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    rules_block.paragraph(state, start_line, end_line, silent)
    state.tokens[-2].content = state.getLines(start_line, state.line, state.blkIndent, False)
    return True


def _parse_indented_code(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    if is_matched := rules_block.code(state, start_line, end_line, silent):
        state.tokens[-1].content = state.getLines(start_line, state.line, state.blkIndent, False)
    return is_matched


def _parse_blockquote(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """A quote needs a space after its marker, so `>>> x` and `>5` are text."""
    has_marker = _QUOTE_START.match(state.src, state.bMarks[start_line] + state.tShift[start_line])
    return bool(has_marker) and rules_block.blockquote(state, start_line, end_line, silent)


def _parse_emphasis(state: StateInline, silent: bool) -> bool:
    """Only asterisks emphasize, and not where they may be operators."""
    start = state.pos
    if state.src[start] != "*" or not rules_inline.emphasis.tokenize(state, silent):
        return False
    for delimiter in state.delimiters[start - state.pos :]:
        delimiter.open &= not (start and _OPERAND_END.match(state.src, start - 1))
        delimiter.close &= not _OPERAND_START.match(state.src, state.pos)
    return True


def _parse_link(state: StateInline, silent: bool) -> bool:
    """An image stays text, since the page loads nothing from outside."""
    return state.src[state.pos - 1 : state.pos] != "!" and rules_inline.link(state, silent)
