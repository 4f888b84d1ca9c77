"""Text as formatted Markdown, beside its raw form. A block that formatting would change stays plain."""

import re
from collections.abc import Iterator
from functools import lru_cache
from html import unescape

from markdown_it.tree import SyntaxTreeNode
from markupsafe import Markup, escape

from preferent.rendering.elements import build_element, detect_direction, normalize_text
from preferent.rendering.markdown_parser import ModelOutputParser

_MAX_PARSED_CHARACTERS = 200_000
# Each annotator of a question, and each of its attributes, gets the same texts.
_CACHED_TEXT_COUNT = 512
_MAX_CODE_LINE_LENGTH = 120
_MIN_PROSE_LETTER_FRACTION = 0.9
_PARSER = ModelOutputParser()
_PLAIN_NODE_TYPES = {"root", "paragraph", "inline", "text"}
_INDENTED_LINE = re.compile(r"^(?:\t| {2})", re.MULTILINE)
_NESTED_INDENTED_LINE = re.compile(r"^(?:\t| {4})", re.MULTILINE)
_SYNTAX_CHARACTERS = re.compile(r"[\s*_~`#>|:+\-•()\[\]\\]+")
_POSSIBLE_SYNTAX = re.compile(r"[\n*~`\[]|^(?:[\s#>+_-]|\d+[.)])")
_HTML_TAG = re.compile(r"<[^>]*>")


@lru_cache(_CACHED_TEXT_COUNT)
def render_markdown(text: str) -> Markup:
    """Return `.formatted`, followed by `.raw` if formatting changes anything. CSS shows one of the two."""
    text = normalize_text(text)
    if not text.strip():
        return build_element("p", "(only white space)" if text else "(empty)", class_="placeholder")
    if len(text) > _MAX_PARSED_CHARACTERS:
        return _render_plain(text)
    if not _POSSIBLE_SYNTAX.search(text):  # Most prompts are one plain line.
        return build_element("div", _render_plain(text), class_="text")
    try:
        root = SyntaxTreeNode(_PARSER.parse(text))
        blocks = list(_render_blocks(root, text.split("\n")))
        if all(node.type in _PLAIN_NODE_TYPES for node in root.walk()):
            return build_element("div", *blocks, class_="text")
    except RecursionError:  # Emphasis can nest without a limit.
        return _render_plain(text)
    return build_element("div", *blocks, class_="text formatted") + render_raw(text)


def render_raw(*children: str, class_name: str = "raw") -> Markup:
    return build_element("div", *children, class_=f"verbatim {class_name}")


def render_code(code: str, language: str = "") -> Markup:
    caption = build_element("span", language, class_="language") if language else ""
    block = build_element("pre", build_element("code", code), tabindex="0")
    return build_element("div", caption, block, class_="code-block", dir="ltr")


def _render_blocks(root: SyntaxTreeNode, lines: list[str]) -> Iterator[Markup]:
    """One blank line between two blocks is their margin. Any other blank line is kept."""
    previous_end = -1
    for node in root.children:
        start, end = node.map or (0, 0)
        while end > start + 1 and not lines[end - 1].strip():
            end -= 1
        yield _render_blank_lines(start - previous_end - 1)
        source, html = "\n".join(lines[start:end]), _render_node(node)
        visible_text = unescape(_HTML_TAG.sub("", html))
        # A table drops the cells that exceed its header, and deep nesting drops the rest of a block.
        is_complete = _SYNTAX_CHARACTERS.sub("", visible_text) == _SYNTAX_CHARACTERS.sub("", source)
        yield html if (is_complete and visible_text.strip()) or node.type == "hr" else _render_plain(source)
        previous_end = end
    yield _render_blank_lines(len(lines) - previous_end - 2)


def _render_blank_lines(count: int) -> Markup:
    return build_element("div", "\n" * count, class_="blank-lines") if count > 0 else Markup()


def _render_plain(text: str) -> Markup:
    return build_element("p", text, class_="plain", dir=detect_direction(text))


def _render_node(node: SyntaxTreeNode) -> Markup:
    match node.type:
        case "text":
            return escape(node.content)
        case "code_inline":
            return build_element("code", node.content, dir="ltr")
        case "fence":
            return render_code(node.content.removesuffix("\n"), node.info.strip())
        case "code_block":
            return _render_plain(node.content) if _is_prose(node.content) else render_code(node.content)
        case "paragraph":
            return _render_paragraph(node)
    children = [_render_node(child) for child in node.children]
    match node.type:
        case "inline":
            return Markup().join(children)
        case "link":
            # It is not an anchor: the destination is shown, and cannot be opened by accident.
            url = build_element("span", f"({node.attrs['href']})", class_="url", dir="ltr")
            return build_element("span", *children, class_="link") + " " + url
        case "heading" if not any(map(str.isalpha, node.children[0].content)):
            return build_element("p", f"{node.markup} ", *children)  # Such as the "#### 72" of GSM8K.
        case "heading":
            return build_element(
                "p", *children, class_=f"heading {node.tag}", dir=_detect_node_direction(node)
            )
        case "list_item":
            # The browser would renumber the items.
            marker = node.info + node.markup if node.info or node.markup == "+" else "•"
            marker_element = build_element("span", marker, class_="marker")
            return build_element("li", marker_element, build_element("div", *children))
        case "table":
            table = build_element("table", *children)
            return build_element("div", table, class_="table", tabindex="0", dir=_detect_node_direction(node))
        case "th" | "td":
            alignment = str(node.attrs.get("style", "")).removeprefix("text-align:")
            return build_element(node.tag, *children, class_=alignment)
        case "bullet_list" | "ordered_list" | "blockquote":
            return build_element(node.tag, *children, dir=_detect_node_direction(node))
    return build_element(node.tag, *children)


def _render_paragraph(node: SyntaxTreeNode) -> Markup:
    (inline,) = node.children
    source = inline.content
    indented_line = _NESTED_INDENTED_LINE if node.level else _INDENTED_LINE
    if "\n" in source and indented_line.search(source) and not _is_prose(source):
        return render_code(source)
    html = _render_node(inline)
    if html.count("\n") != source.count("\n"):  # Inline code turns a line break into a space.
        return _render_plain(source)
    return build_element("p", html, dir=detect_direction(source))


def _is_prose(text: str) -> bool:
    """Any other indented text is code without a fence, such as the body of a function."""
    return detect_direction(text) == "rtl" or any(
        sum(character.isalpha() or character == " " for character in line)
        > _MIN_PROSE_LETTER_FRACTION * len(line)
        for line in text.split("\n")
        if len(line.strip()) > _MAX_CODE_LINE_LENGTH
    )


def _detect_node_direction(node: SyntaxTreeNode) -> str:
    return detect_direction(" ".join(child.content for child in node.walk() if child.type == "text"))
