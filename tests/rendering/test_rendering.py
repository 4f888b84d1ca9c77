import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preferent.rendering.diff import render_diff
from preferent.rendering.markdown import render_markdown
from preferent.rendering.messages import MessageRenderer, pair_tool_results

FRAGMENTS = [
    *["\n", "\n\n", " ", "    ", "\t", "*", "**", "_", "`", "```", "~~", "# ", "> ", "- ", "1. ", "7) "],
    *["---", "| a | b |\n|---|---|\n", "|", "[", "](", "https://x.y", ")", "!", "\\", "&amp;", "[r]: "],
    *['"', "=", "x", "<script>", "<img src=x>", "<!--", "word", "مرحبا", "42"],
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
ALLOWED_TAGS = {"div", "p", "span", "pre", "code", "em", "strong", "s", "ul", "ol", "li", "hr", "blockquote"}
ALLOWED_TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attribute_names, self.text = [], set(), ""
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attribute_names |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def parse_formatted(text):
    return ParsedHtml(str(render_markdown(text)).partition('<div class="verbatim raw">')[0])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(TEXTS.filter(str.strip))
def test_markdown_keeps_every_word_and_adds_no_active_element(text):
    html = render_markdown(text)
    parsed = ParsedHtml(html)
    assert set(parsed.tags) <= ALLOWED_TAGS
    assert parsed.attribute_names <= {"class", "dir", "tabindex"}
    assert re.findall(r"[^\W_]", parse_formatted(text).text) == re.findall(r"[^\W_]", text)
    assert "formatted" not in html or parsed.text.endswith(text)


@pytest.mark.parametrize(
    "text",
    [
        "She has 2*3=<<2*3=6>>6 and 4*5 eggs, or 2**3 + 4**2, or (a+b)*(c+d)*2.",
        "Define __init__ and _private_ in a_b_c.",
        r"\(x\) \[y\] \{z\} \\ C:\_dir &amp; &#60;",
        ">>> print(1)\n>5",
        "#### 72",
        "Title\n===",
        "[1]: https://example.org",
        "![alt](https://example.org/a.png) and f[i](x)",
        "`a\nb`",
        "  two spaces,  a double space and a trailing one ",
        "    s = 0\n    # comment\n        s *= x * y",
        "if a:\n  b = *c*\n",
        "| a |\n|---|\n| 1 | 2 |",
        "> " * 40 + "deep",
        "*a " * 600 + "b* " * 600,
    ],
    ids=lambda text: text[:20],
)
def test_text_that_commonmark_would_change_is_shown_verbatim(text):
    assert parse_formatted(text).text.rstrip() == text.rstrip()
    assert parse_formatted(text).text.endswith(" ") == text.endswith(" ")


def test_formatting_applies_and_keeps_list_numbers_and_blank_lines():
    parsed = parse_formatted("**是**的 *a* `b`\n\n1. x\n1. y\n5. z\n\n\n\nend")
    assert {"strong", "em", "code", "ol"} <= set(parsed.tags)
    assert parsed.text == "是的 a b1.x1.y5.z\n\nend"


def test_control_characters_are_visible():
    assert parse_formatted("a\u202eb\x1b\ud800\r\nc").text == "a\\u202eb\\x1b\\ud800\nc"


@settings(max_examples=100, deadline=None, derandomize=True)
@given(TEXTS, TEXTS)
def test_diff_keeps_both_texts_and_leaves_only_common_text_unmarked(first, second):
    htmls = render_diff(first, second)
    assert [ParsedHtml(html).text for html in htmls] == [first, second]
    assert len({re.sub("<mark>.*?</mark>", "", html, flags=re.DOTALL) for html in htmls}) == 1


def test_tool_results_without_ids_pair_by_name_and_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("f", "g", "f")]
    results = [{"role": "tool", "name": name, "content": str(index)} for index, name in enumerate("gffh")]
    turn, unmatched = pair_tool_results([{"role": "assistant", "content": "", "tool_calls": calls}, *results])
    assert {index: result["content"] for index, result in turn.results.items()} == {1: "0", 0: "1", 2: "2"}
    assert unmatched.message == results[3]


def test_every_field_of_message_is_escaped():
    markup = '"><script>'
    call = {"function": {"name": markup, "arguments": {markup: [markup]}}}
    messages = [
        {
            "role": "assistant",
            "content": [{"type": markup}],
            "thinking": markup,
            "tool_calls": [call, markup],
        },
        *[{"role": role, "name": markup, "content": markup} for role in ("tool", "tool", markup, "user")],
    ]
    renderer = MessageRenderer(lambda part: "")
    html = renderer.render_prompt(messages, [call]) + renderer.render_completion(messages, markup)
    assert "script" not in ParsedHtml(html).tags
