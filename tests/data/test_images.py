"""Reading, validating and writing the images of prompts."""

import base64
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import preferent
from preferent.data import images, media
from preferent.data.duplicates import DuplicateIndex
from preferent.data.reader import read_dataset
from preferent.errors import DataError

PAIR = {"chosen": "A cat.", "rejected": "A dog."}


def encode_image(color, size=(8, 6), image_format="PNG", **options):
    buffer = io.BytesIO()
    Image.new("RGB", size, color).save(buffer, image_format, **options)
    return buffer.getvalue()


RED, BLUE = encode_image("red"), encode_image("blue")
RED_BASE64 = base64.b64encode(RED).decode()
RED_URL = f"data:image/png;base64,{RED_BASE64}"


@pytest.fixture
def write_data(tmp_path):
    """Writes rows to a file beside photos/red.png and photos/blue.png."""
    (tmp_path / "data/photos").mkdir(parents=True)
    (tmp_path / "data/photos/red.png").write_bytes(RED)
    (tmp_path / "data/photos/blue.png").write_bytes(BLUE)

    def write_file(*rows):
        path = tmp_path / "data/rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write_file


def make_turn(*parts, role="user"):
    return {
        "role": role,
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


def describe_messages(messages):
    """Return the text of each message, with the color of each image in brackets."""

    def describe_part(part):
        if "text" in part:
            return part["text"]
        red, _, blue = images.get_part_image(part).load().getpixel((0, 0))
        return "[red]" if red > blue else "[blue]"

    contents = (message["content"] for message in messages)
    return [
        content if isinstance(content, str) else "".join(map(describe_part, content)) for content in contents
    ]


SAME_ROWS = {
    "typed part": {"prompt": [make_turn({"type": "image", "path": "photos/red.png"}, "What?")]},
    "transformers part": {"prompt": [make_turn({"type": "image", "image": "photos/red.png"}, "What?")]},
    "image column": {"prompt": "What?", "image": "photos/red.png"},
    "images column": {"prompt": [make_turn("What?")], "images": ["photos/red.png"]},
    "TRL placeholder": {
        "prompt": [make_turn({"type": "image", "text": None}, "What?")],
        "images": [{"path": "photos/red.png", "bytes": None}],
    },
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": "<image>What?"}],
        "images": ["photos/red.png"],
    },
    "OpenAI": {
        "prompt": [make_turn({"type": "image_url", "image_url": {"url": RED_URL, "detail": "low"}}, "What?")]
    },
    "OpenAI responses": {"prompt": [make_turn({"type": "input_image", "image_url": RED_URL}, "What?")]},
    "Anthropic": {
        "prompt": [make_turn({"type": "image", "source": {"type": "base64", "data": RED_BASE64}}, "What?")]
    },
    "Ollama": {"prompt": [{"role": "user", "content": "What?", "images": [RED_BASE64]}]},
    "part and column": {
        "prompt": [make_turn({"type": "image", "image": RED_URL}, "What?")],
        "images": ["photos/red.png"],
    },
    "Windows path": {"prompt": "What?", "Image Path": " photos\\red.png "},
    "list as text": {"prompt": "What?", "images": "['photos/red.png']"},
}


@pytest.mark.parametrize("row", SAME_ROWS.values(), ids=SAME_ROWS)
def test_every_convention_gives_same_prompt_and_fingerprint(write_data, row):
    dataset = read_dataset(write_data(row | PAIR))
    assert describe_messages(dataset[0].prompt) == ["[red]What?"]
    assert dataset[0].extra_columns == {}
    assert dataset.fingerprint == read_dataset([{"prompt": "What?", "image": RED} | PAIR]).fingerprint


def test_embedded_images_are_read_from_parquet_datasets_and_objects(tmp_path):
    import datasets

    rows = [
        {"prompt": "What?", "images": [{"bytes": content, "path": "gone.png"}]} | PAIR
        for content in (RED, BLUE)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    for source in (tmp_path / "rows.parquet", dataset, dataset.to_iterable_dataset(), list(dataset)):
        assert [describe_messages(example.prompt) for example in read_dataset(source)] == [
            ["[red]What?"],
            ["[blue]What?"],
        ]
    assert read_dataset(dataset).fingerprint == read_dataset(tmp_path / "rows.parquet").fingerprint


def test_placeholders_are_filled_in_order_across_turns():
    turns = ["A<image>B", "<image> is a tag.", "C<image>", "Done."]
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]
    (example,) = read_dataset([{"messages": messages, "images": [BLUE, RED]}])
    assert describe_messages(example.completions[0]) == ["A[blue]B", "<image> is a tag.", "C[red]", "Done."]


def test_placeholder_without_image_column_stays_text():
    assert read_dataset([{"prompt": "What is <image> in SVG?"}])[0].prompt == "What is <image> in SVG?"


def test_image_column_is_selected_or_ignored(tmp_path):
    row = {"prompt": "What?", "image": RED, "image_url": "https://example.com/a.png", "scan": BLUE} | PAIR
    assert describe_messages(read_dataset([row])[0].prompt) == ["[red]What?"]
    assert describe_messages(read_dataset([row], ["images=scan"])[0].prompt) == ["[blue]What?"]
    numbered_row = {"prompt": "What?", "image_2": BLUE, "image_1": RED, "image_3": None}
    assert describe_messages(read_dataset([numbered_row], prompts_only=True)[0].prompt) == [
        "[red][blue]What?"
    ]
    preferent.data.convert(
        [{"prompt": "Fix it.", "image": "python:3"}], columns=["images="], out=tmp_path / "out.jsonl"
    )
    assert read_dataset(tmp_path / "out.jsonl")[0].extra_columns == {"original_image": "python:3"}


INVALID_ROWS = {
    "missing": ({"image": "photos/gone.png"}, "column 'image'.*'photos/gone.png' does not exist"),
    "directory": ({"image": "photos"}, "does not exist"),
    "not an image": ({"image": "rows.jsonl"}, "rows.jsonl cannot be read"),
    "truncated": ({"image": "photos/truncated.jpg"}, "truncated.jpg cannot be read"),
    "oversized": ({"image": "photos/large.png"}, "large.png has more than 10,000 pixels"),
    "URL": ({"image": "https://example.com/a.png"}, "no URL is fetched"),
    "URL part": (
        {"prompt": [make_turn({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}})]},
        "no URL is fetched",
    ),
    "invalid base64": ({"image": "data:image/png;base64,é"}, "not valid base64"),
    "number": ({"image": 7}, "7 is not an image"),
    "too few": ({"prompt": "<image><image>", "images": ["photos/red.png"]}, "2 image placeholders.*1 image"),
    "none": ({"prompt": "<image>What?", "images": []}, "1 image placeholder.*0 images"),
    "unused column": (
        {"prompt": [make_turn({"type": "image", "path": "photos/red.png"})], "image": "photos/blue.png"},
        "no placeholder",
    ),
    "two columns": ({"image": "photos/red.png", "images": ["photos/blue.png"]}, "--columns images="),
    "images of one side": (
        {"images": ["photos/red.png"], "rejected_images": ["photos/blue.png"]},
        "own images",
    ),
}


@pytest.mark.parametrize(("row", "message"), INVALID_ROWS.values(), ids=INVALID_ROWS)
def test_invalid_image_is_named_with_its_line(write_data, monkeypatch, row, message):
    valid_row = {"prompt": "What?", "image": "photos/red.png"} | PAIR
    path = write_data(valid_row, {"prompt": "What?"} | PAIR | row)
    Image.effect_noise((96, 96), 50).save(buffer := io.BytesIO(), "JPEG")
    (path.parent / "photos/truncated.jpg").write_bytes(buffer.getvalue()[:-500])
    (path.parent / "photos/large.png").write_bytes(encode_image("red", (101, 100)))
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)
    with pytest.raises(DataError, match=f"rows.jsonl, line 2.*{message}"):
        read_dataset(path)


def test_changed_image_changes_fingerprint_and_is_not_loaded(write_data):
    path = write_data({"prompt": "What?", "image": "photos/red.png"} | PAIR)
    dataset = read_dataset(path)
    (path.parent / "photos/red.png").write_bytes(encode_image("green", (9, 9)))
    with pytest.raises(DataError, match="changed while"):
        images.load_prompt_images(dataset[0].prompt)
    assert read_dataset(path).fingerprint != dataset.fingerprint


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_size_follows_exif_orientation_and_preview_has_no_metadata(image_format):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "CameraMaker"
    image = images.register_bytes(encode_image("red", (16, 8), image_format, exif=exif))
    assert image.size == image.load().size == (8, 16)
    for preview_format in ("JPEG", "PNG"):
        assert b"CameraMaker" not in base64.b64decode(
            images.make_data_url(image, 8, preview_format).partition(",")[2]
        )


def test_transparent_pixels_become_white():
    image = images.register_pil_image(Image.new("RGBA", (2, 2), (0, 0, 0, 0)))
    assert np.asarray(image.load()).min() == 255


def test_output_directory_is_self_contained(write_data, tmp_path):
    path = write_data(
        {"prompt": "What?", "image": "photos/blue.png"} | PAIR, {"prompt": "What?", "image": RED_URL} | PAIR
    )
    fingerprint = read_dataset(path).fingerprint
    preferent.data.convert(path, out=path.with_name("beside.jsonl"))
    first_row = json.loads(path.with_name("beside.jsonl").read_text().splitlines()[0])
    assert media.list_image_parts(first_row["prompt"]) == [{"type": "image", "path": "photos/blue.png"}]
    preferent.data.convert(path, out=tmp_path / "out/rows.jsonl")
    shutil.rmtree(path.parent)
    assert (
        read_dataset((tmp_path / "out").rename(tmp_path / "moved") / "rows.jsonl").fingerprint == fingerprint
    )


def test_rows_are_grouped_by_image_and_not_by_question(write_data):
    rows = [("What?", "photos/red.png"), ("What?", "photos/blue.png"), ("Where?", RED_URL)]
    dataset = read_dataset(write_data(*({"prompt": prompt, "image": image} for prompt, image in rows)))
    first, second, third = DuplicateIndex(dataset).compute_group_keys()
    assert first == third != second


def test_rated_rows_join_only_with_same_image():
    rows = [
        {"prompt": "What?", "image": image, "completion": f"A{score}", "score": score}
        for score in (0, 1)
        for image in (RED, BLUE)
    ]
    assert [len(example.completions) for example in read_dataset(rows)] == [2, 2]
