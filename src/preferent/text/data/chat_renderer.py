"""Renders examples with the model's chat template, and tokenizes them into prefix trees.

The token ids equal those of `apply_chat_template`, with one exception: a reserved token inside a message is
escaped, and stays text. The loss mask covers a completion from its first token through its terminator.
"""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import Any, Self

from preferent.data.records import Example
from preferent.errors import DataError, ModelError
from preferent.text.data.bare_strings import BareStringRenderer
from preferent.text.data.completion_parser import CompletionParser, ParsedCompletion
from preferent.text.data.conversation import Conversation
from preferent.text.data.escaping_tokenizer import EscapingTokenizer, get_affixes
from preferent.text.data.image_markers import has_markers, replace_markers
from preferent.text.data.image_tokens import ImageTokenizer
from preferent.text.data.media_validation import validate_media
from preferent.text.data.messages import MessagePreparer
from preferent.text.data.prefix_tree import PrefixTree, TokenIds
from preferent.text.data.row_tokenizer import RenderedRow, RenderedText, RowTokenizer, TokenizedRow
from preferent.text.data.special_tokens import add_missing_markers, find_reserved_tokens
from preferent.text.data.template import (
    ChatTemplate,
    RenderError,
    TemplateInputs,
    make_plain_template,
)
from preferent.text.data.template_options import (
    NAMED_TEMPLATES,
    TemplateConfig,
    apply_template_options,
    get_row_kwargs,
    get_template_text,
)
from preferent.text.data.text_pairs import TextPairEncoder, flatten_text
from preferent.text.data.turn_format import TurnFormat
from preferent.text.data.turns import TurnRenderer
from preferent.text.model_source import ModelSource

# Keys of settings that are saved in the tokenizer's config.
_READS_TRUNCATED_KEY = "reads_truncated_answers"
_READS_TEXT_PAIRS_KEY = "reads_text_pairs"
_UNLIMITED_CONTEXT_LENGTH = 2**30


class ChatRenderer:
    """Renders for one model. `chat_template` is "auto", "none" (bare strings), "tools" or a Jinja file.

    `date` is what the template prints as today. With `format_version` 1, the tokenizer gains no tokens and
    an encoder keeps the input format of that version, so that a version-1 checkpoint can be resumed.
    """

    def __init__(
        self,
        source: ModelSource,
        chat_template: str = "auto",
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
        format_version: int = 2,
    ) -> None:
        self.tokenizer = tokenizer = source.get_tokenizer()
        self.is_causal, self._is_classifier = source.is_causal, source.is_classifier
        self.date = date or datetime.date.today()
        self.context_length = _get_context_length(source, tokenizer)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(
                f"The model {source.display_name} has no fast tokenizer. Add a tokenizer.json to it."
            )
        if self.is_causal and tokenizer.eos_token is None:
            raise ModelError(
                f"The tokenizer of {source.display_name} has no eos_token. Set one in its config."
            )

        original_template = get_template_text(tokenizer)
        options = apply_template_options(tokenizer, chat_template, template_kwargs or {}, system_prompt)
        is_bare_by_default = not tokenizer.chat_template and (self.is_causal or self._is_classifier)
        self.bare_strings: bool = tokenizer.init_kwargs.get("bare_strings", is_bare_by_default)
        self.images = ImageTokenizer(source, processor_kwargs or {})
        images = self.images if self.images.is_supported else None
        settings = [tokenizer.chat_template, self.bare_strings, *options]
        self.fingerprint = sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]

        self._template_source = tokenizer.chat_template or make_plain_template(
            self.is_causal, *get_affixes(tokenizer)
        )
        self.system_prompt = options.system_prompt
        self.template = template = ChatTemplate(
            tokenizer, self._template_source, options.kwargs, self.date, images
        )
        try:
            self.turn_format = TurnFormat(template)
        except RenderError as error:
            raise ModelError(
                f"On one user and one assistant message, {error}. Give another with --chat-template."
            ) from error
        self.added_token_ids: list[int] = []
        if chat_template not in NAMED_TEMPLATES and format_version > 1:
            self.added_token_ids = add_missing_markers(tokenizer, self.turn_format, original_template)
        template_text = "".join([template.text, self.turn_format.render_examples(), *get_affixes(tokenizer)])
        self.escaping_tokenizer = EscapingTokenizer(
            tokenizer, find_reserved_tokens(tokenizer, source.config, template_text), images
        )

        terminators = [
            *self.turn_format.find_terminators(self.escaping_tokenizer.reserved_pattern),
            tokenizer.eos_token,
        ]
        self._terminators = list(dict.fromkeys(filter(None, terminators)))
        self._turn_renderer = TurnRenderer(
            template, self.turn_format, self._terminators, tokenizer.eos_token or ""
        )
        self._row_tokenizer = RowTokenizer(tokenizer, self.escaping_tokenizer, self.turn_format.header)
        self._message_preparer = MessagePreparer(
            self.escaping_tokenizer, self.turn_format, options.system_prompt
        )
        self._bare_renderer = BareStringRenderer(
            tokenizer,
            self.escaping_tokenizer,
            self.turn_format,
            self._terminators,
            is_causal=self.is_causal,
            is_default=self.bare_strings,
            system_prompt=options.system_prompt,
        )
        self._pair_encoder = None
        if format_version > 1 and _reads_text_pairs(source, tokenizer):
            tokenizer.init_kwargs[_READS_TEXT_PAIRS_KEY] = True
            self._pair_encoder = TextPairEncoder(tokenizer, self.escaping_tokenizer)

    @classmethod
    def from_config(
        cls,
        source: ModelSource,
        config: TemplateConfig,
        date: datetime.date | None = None,
        format_version: int = 2,
    ) -> Self:
        return cls(
            source,
            config.chat_template,
            template_kwargs=config.get_template_kwargs(),
            system_prompt=config.system_prompt,
            processor_kwargs=config.get_processor_kwargs(),
            date=date,
            format_version=format_version,
        )

    @property
    def stop_ids(self) -> set[int]:
        return set(self.tokenizer.convert_tokens_to_ids(self._terminators))

    def build_trees(self, examples: Sequence[Example], single_sequence: bool = False) -> list[PrefixTree]:
        """Return a prefix tree for each example.

        A multi-turn completion may need several sequences, if the template rewrites earlier turns. With
        `single_sequence`, each completion is exactly one, which is the input of a classifier.
        """
        return [row.tree for row in self.tokenize_rows(examples, single_sequence)]

    def encode_prompts(self, examples: Sequence[Example]) -> list[TokenIds]:
        """Return each prompt's token ids, of shape (prompt_length,), with the generation prompt."""
        return [row.tree[0].ids for row in self.tokenize_prompts(examples)]

    def tokenize_rows(
        self, examples: Iterable[Example], single_sequence: bool = False, max_length: int | None = None
    ) -> Iterator[TokenizedRow]:
        """Like `build_trees`, but lazy, and skips the work for tokens far beyond `max_length`."""
        if self._pair_encoder:
            return (self._tokenize_pairs(self._pair_encoder, example, max_length) for example in examples)
        rows = (self._render_row(example, single_sequence, max_length) for example in examples)
        return self._row_tokenizer.tokenize(rows, max_length)

    def tokenize_prompts(
        self, examples: Iterable[Example], max_length: int | None = None
    ) -> Iterator[TokenizedRow]:
        rows = (RenderedRow([RenderedText(self._render_prompt(example), [])]) for example in examples)
        return self._row_tokenizer.tokenize(rows, max_length)

    def render_text(self, example: Example, completion_index: int | None = None) -> str:
        """Return the model's input as text: the prompt, and the completion at `completion_index`, if any."""
        if completion_index is None:
            return self._format_for_display(self._render_prompt(example))
        if self._pair_encoder:
            (tree,) = self.build_trees([example])
            return self.escaping_tokenizer.decode(tree[completion_index].ids.tolist())
        example = replace(
            example,
            completions=(example.completions[completion_index],),
            truncated=(example.is_truncated(completion_index),),
        )
        single_sequence = self._is_classifier or not self.is_causal
        row = self._render_row(example, single_sequence, max_length=None)
        if not row.texts:  # Every assistant turn is masked.
            row = self._render_row(example, single_sequence=True, max_length=None)
        return self._format_for_display(row.texts[-1].text)

    def render_escaped_prompt(self, example: Example) -> str:
        """Return the text before a completion, with reserved tokens escaped even in pre-rendered text."""
        if self._bare_renderer.applies_to(example):
            return self._bare_renderer.render_prompt(str(example.prompt))
        with _locate_errors(example):
            return self._start_conversation(example).render_prompt()

    def render_answer_context(self, example: Example, reasoning: str = "") -> str:
        """Like `render_escaped_prompt`, but continued through `reasoning` to the start of the content."""
        prompt = self.render_escaped_prompt(example)
        reasoning = self.escaping_tokenizer.escape_special_tokens(reasoning)
        if self._bare_renderer.applies_to(example):
            return f"{prompt}{reasoning}\n\n" if reasoning else prompt
        return self._turn_renderer.render_reasoning(
            prompt, reasoning.replace(self.turn_format.end_marker, "")
        )

    def parse_completion(
        self, prompt_ids: TokenIds, completion_ids: TokenIds, truncated: bool, stop: Sequence[str] = ()
    ) -> ParsedCompletion:
        """Parse sampled tokens, up to the first of the `stop` strings.

        `text` starts with the reasoning delimiter even if the prompt prefilled it.
        """
        return self.parser.parse(prompt_ids, completion_ids, truncated, stop)

    def get_token_type_ids(self, ids: TokenIds) -> TokenIds | None:
        """Return the segment ids of a text pair, in the shape of `ids`, or None if the model takes none."""
        return self._pair_encoder.get_token_type_ids(ids) if self._pair_encoder else None

    def record_truncated_training(self) -> None:
        """Omit the terminator of this classifier's truncated completions, also after it is reloaded.

        Any other classifier was trained to pool at a terminator, so it gets one after every completion.
        """
        self.tokenizer.init_kwargs[_READS_TRUNCATED_KEY] = True

    @cached_property
    def parser(self) -> CompletionParser:
        return CompletionParser(
            self.tokenizer,
            self.escaping_tokenizer,
            self.turn_format,
            self._terminators,
            self._turn_renderer.dropped_fields,
            self.bare_strings,
        )

    def validate_media(self, example: Example, allows_image_completions: bool = False) -> None:
        """Raise if the model cannot read the row's media."""
        if validate_media(example, allows_image_completions):
            self.images.require_support(example.location)

    def _format_for_display(self, escaped_text: str) -> str:
        text = self.escaping_tokenizer.unescape_special_tokens(escaped_text)
        return (
            replace_markers(text, self.images.placeholder)
            if self.images.is_supported and has_markers(text)
            else text
        )

    def _render_prompt(self, example: Example) -> str:
        self.validate_media(example)
        if self._bare_renderer.is_prerendered(example):
            return self._bare_renderer.render_verbatim(str(example.prompt), None, 0, truncated=False).text
        return self.render_escaped_prompt(example)

    def _render_row(self, example: Example, single_sequence: bool, max_length: int | None) -> RenderedRow:
        self.validate_media(example)
        omits_terminator = self.is_causal and (
            not single_sequence or self.tokenizer.init_kwargs.get(_READS_TRUNCATED_KEY, False)
        )
        completions = [
            (completion, index, omits_terminator and example.is_truncated(index))
            for index, completion in enumerate(example.completions)
        ]
        is_prerendered = self._bare_renderer.is_prerendered(example)
        if self._bare_renderer.applies_to(example):
            render = (
                self._bare_renderer.render_verbatim
                if is_prerendered
                else self._bare_renderer.render_completion
            )
            return RenderedRow(
                [
                    render(str(example.prompt), flatten_text(completion), index, truncated)
                    for completion, index, truncated in completions
                ]
            )
        texts, omitted_length = [], 0
        with _locate_errors(example):
            conversation = self._start_conversation(example)
            for completion, index, truncated in completions:
                messages = self._message_preparer.prepare(
                    completion, "assistant", starts_conversation=not example.prompt
                )
                if single_sequence:
                    texts.append(conversation.render_single_sequence(messages, index, truncated))
                    continue
                row = conversation.render_completion(
                    messages, index, truncated, max_length, self.escaping_tokenizer.count_tokens
                )
                texts += row.texts
                omitted_length = max(omitted_length, row.omitted_length)
        return RenderedRow(texts, omitted_length)

    def _start_conversation(self, example: Example) -> Conversation:
        # A model that is trained with the plain template is saved with it.
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = self._template_source
        prompt = self._message_preparer.prepare(example.prompt, "user", starts_conversation=True)
        inputs = TemplateInputs(
            self.escaping_tokenizer.escape_special_tokens(example.tools) or None,
            self.escaping_tokenizer.escape_special_tokens(get_row_kwargs(example)),
        )
        # A reward model's template often omits tool definitions, and it can score without them.
        return Conversation(self._turn_renderer, prompt, inputs, ignore_tools=self._is_classifier)

    def _tokenize_pairs(
        self, pair_encoder: TextPairEncoder, example: Example, max_length: int | None
    ) -> TokenizedRow:
        self.validate_media(example)
        with _locate_errors(example):
            prompt = self._message_preparer.prepare(example.prompt or [], "user", starts_conversation=True)
            completions = [
                self._message_preparer.prepare(completion, "assistant", starts_conversation=False)
                for completion in example.completions
            ]
        tree = []
        for index, messages in enumerate(completions):
            context, response = (prompt, messages) if prompt else (messages[:-1], messages[-1:])
            tree.append(pair_encoder.encode(flatten_text(context), flatten_text(response), index, max_length))
        return TokenizedRow(tree, max((len(sequence.ids) for sequence in tree), default=0))


@contextmanager
def _locate_errors(example: Example) -> Iterator[None]:
    try:
        yield
    except RenderError as error:
        is_about_tools = "leaves its tool" in str(error)
        raise DataError(
            f"{example.location or 'A row'}: {error}. "
            "Fix the row, or give another template with --chat-template."
            + (" `--chat-template tools` adds tool calling to this one." if is_about_tools else "")
        ) from error


def _get_context_length(source: ModelSource, tokenizer: Any) -> int:
    config = source.config.get_text_config()
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    if not source.is_causal:
        limits.append(tokenizer.model_max_length)
    return min(limit for limit in [*limits, _UNLIMITED_CONTEXT_LENGTH] if limit and limit > 0)


def _reads_text_pairs(source: ModelSource, tokenizer: Any) -> bool:
    """Whether the model is an encoder classifier that was trained on `tokenizer(prompt, completion)`."""
    if source.is_causal or not source.is_classifier or tokenizer.chat_template:
        return False
    if tokenizer.init_kwargs.get("bare_strings"):
        return False
    # Version 1 trained reward models on the concatenated texts, and saved no such setting.
    with source.translate_load_errors():
        is_trained_by_preferent = hasattr(source.config, "mean_score") or source.find_file(
            source.name, "taught_by.json"
        )
    return tokenizer.init_kwargs.get(_READS_TEXT_PAIRS_KEY, not is_trained_by_preferent)
