"""Converts a model to GGUF with llama.cpp's converter, and writes a Modelfile for Ollama."""

import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from preferent.errors import DependencyError, ModelError
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.template import RenderError

logger = logging.getLogger(__name__)

GGUF_FILENAME = "model.gguf"

_CONVERTER_NAME = "convert_hf_to_gguf.py"
_OUTPUT_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_ERROR_LINE_COUNT = 5
_PROBE = "zqprobe0qz"


def find_converter(llama_cpp: str | Path | None) -> list[str]:
    """Return the command that starts the converter."""
    if llama_cpp is None:
        executable = shutil.which(_CONVERTER_NAME) or shutil.which(_CONVERTER_NAME.removesuffix(".py"))
        path = Path(executable) if executable else None
    else:
        path = Path(llama_cpp).expanduser().resolve()
        path = path / _CONVERTER_NAME if path.is_dir() else path
    if path is None or not path.is_file():
        raise DependencyError(
            f"--format gguf needs llama.cpp's {_CONVERTER_NAME}, which is not "
            f"{'on PATH' if llama_cpp is None else f'at {llama_cpp}'}. Run `git clone "
            "https://github.com/ggml-org/llama.cpp` and `pip install sentencepiece`, and pass the clone as "
            "--llama-cpp."
        )
    return [sys.executable, str(path)] if path.suffix == ".py" else [str(path)]


def convert_to_gguf(
    converter: list[str], model_directory: Path, dtype: torch.dtype, output_path: Path
) -> None:
    arguments = [str(model_directory), "--outfile", str(output_path), "--outtype", _OUTPUT_TYPES[dtype]]
    result = subprocess.run(
        [*converter, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode or not output_path.is_file():
        last_lines = "\n".join(result.stdout.strip().splitlines()[-_ERROR_LINE_COUNT:])
        raise ModelError(
            f"{converter[-1]} exited with status {result.returncode}:\n{last_lines}\n"
            "Install any package that it lacks, or update llama.cpp if it does not know the architecture."
        )


def render_modelfile(renderer: ChatRenderer) -> str:
    lines = [f"FROM ./{GGUF_FILENAME}"]
    if template := _derive_go_template(renderer):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        logger.warning("The chat template has no Go equivalent, so the Modelfile has no TEMPLATE. Add one.")
    stop_tokens = renderer.tokenizer.convert_ids_to_tokens(sorted(renderer.stop_ids))
    # A Modelfile has no escape sequences.
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens if not re.search(r'["\r\n]', token)]
    return "\n".join(lines) + "\n"


def _derive_go_template(renderer: ChatRenderer) -> str | None:
    """Ollama takes a Go template, which is assembled from the text that Jinja puts between messages."""
    if renderer.bare_strings:
        return "{{ .Prompt }}"
    default_messages = [("system", renderer.system_prompt)] if renderer.system_prompt else []
    turns = [("user", _PROBE), ("assistant", _PROBE), ("user", _PROBE)]
    if not (segments := _render_segments(renderer, [*default_messages, *turns])):
        return None
    default_start, assistant_start, assistant_end, generation_prompt = segments
    if segments := _render_segments(renderer, [("system", _PROBE), ("user", _PROBE)]):
        system_start = segments[0] + "{{ .System }}" + segments[1]
    else:  # The template has no system role.
        system_start = default_start + '{{ .System }}{{ "\\n\\n" }}'
    return (
        "{{ if .System }}" + system_start + "{{ else }}" + default_start + "{{ end }}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        + assistant_start + "{{ .Content }}" + assistant_end + "{{ end }}{{ end }}" + generation_prompt
    )  # fmt: skip


def _render_segments(renderer: ChatRenderer, messages: list[tuple[str, str]]) -> list[str] | None:
    """Return the text around each `_PROBE` as Go string constants, or None if the template drops one."""
    try:
        text = renderer.template.render(
            [{"role": role, "content": content} for role, content in messages], add_generation_prompt=True
        )
    except RenderError:
        return None
    tokenizer = renderer.tokenizer
    if tokenizer.bos_token and tokenizer.encode(_PROBE)[0] == tokenizer.bos_token_id:
        text = text.removeprefix(tokenizer.bos_token)  # llama.cpp adds it too.
    if text.count(_PROBE) != sum(content == _PROBE for _, content in messages):
        return None
    return ["{{ " + json.dumps(segment, ensure_ascii=False) + " }}" for segment in text.split(_PROBE)]
